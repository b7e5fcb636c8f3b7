# shellcheck shell=bash
# Part of gpu-check: the doctor, the suites and the benchmarks.
# The suites run side by side, and a failure stops nothing unless it is the doctor's. tests/cuda/run says which specs a
# suite has. The benchmarks, which are tests/bench/gpu.py, then have the GPU to themselves.

run_doctor() {
    find_libraries
    start doctor judge_doctor $DOCTOR_LIMIT "$rille" doctor
    wait_for_all
    [[ ${results[0]} == passed ]] || obstacle="there is no usable GPU"
    gpus=$(sed -nE 's/.*GPUs: ([0-9]+).*/\1/p' "$work/doctor.log")
}

# start_specs NAME SUITE [VARIABLE=VALUE...]
start_specs() {
    start "$1" judge_specs $SUITE_LIMIT env OMP_NUM_THREADS=2 "${@:3}" tests/cuda/run "$rille" "$2" --output=TAP
}

start_learning() {
    local gemm
    for gemm in cublaslt own; do
        start "$1:$gemm" judge_script $SUITE_LIMIT env OMP_NUM_THREADS=2 RILLE_CUDA_GEMM=$gemm \
            "$rille" run tests/bench/gpu_learning.lua cuda "${@:2}"
    done
}

start_suite() {
    local gemm seeds=${RILLE_TEST_CASES:-${tiny:+1}}
    case $1 in
    kernels)
        for gemm in cublaslt own; do
            start_specs "$1:$gemm" "$1" RILLE_CUDA_GEMM=$gemm
        done
        ;;
    invariance)
        for gemm in cublaslt own; do
            start_specs "$1:$gemm" "$1" RILLE_CUDA_GEMM=$gemm RILLE_TEST_CASES="${seeds:-12}"
        done
        ;;
    learning) start_learning "$1" ;;
    default-task) [[ ! $model ]] || start_learning "$1" "$model" ;;
    *) start_specs "$1" "$1" ;;
    esac
}

# A single GPU needs no MPI, and its layouts no NCCL. NCCL's log would get into the output that specs compare.
start_rank_suite() {
    local needed='nccl|mpi|mpirun' missing=""
    ((gpus > 1)) || needed=nccl
    if ((gpus > 1)) || [[ $1 == ranks ]]; then
        missing=$(grep -m 1 -oE "\b($needed): missing.*" "$work/doctor.log")
    fi
    if [[ $missing && ! $obstacle ]]; then
        skip "$1" "$missing"
    else
        start "$1" judge_ranks $SUITE_LIMIT env -u NCCL_DEBUG OMP_NUM_THREADS=1 \
            tests/cuda/run "$rille" "$1" --output=TAP
    fi
}

# NCCL's kernels spin until their peers run, so each suite has the GPUs to itself.
run_rank_suite() {
    added_seconds=$((added_seconds + SUITE_LIMIT))
    start_rank_suite "$1"
    wait_for_all
}

# The import also brings the peers' files into the page cache, while the GPU is busy with other stages.
start_importing_peers() {
    timeout --signal=KILL $((SUITE_LIMIT * patience)) "$python" -c \
        'import safetensors, torch; from transformers import LlamaForCausalLM' >"$work/peers.log" 2>&1 </dev/null &
    importer=$!
}

run_benchmarks() {
    local name=$1
    shift
    if [[ $importer ]]; then
        wait "$importer" 2>/dev/null
        has_peers=$(($? == 0)) importer=""
    fi
    if [[ ! $obstacle ]] && ((!has_peers)); then
        keep_log peers
        skip "$name" "$python did not import PyTorch and transformers (see --python): $(tail -n 1 "$work/peers.log")"
        return
    fi
    start "$name" judge_script $TOTAL_LIMIT "$python" -u tests/bench/gpu.py --rille "$rille" \
        --report "$work/tables.md" ${tiny:+"$tiny"} "$@"
    wait_for_all
}
