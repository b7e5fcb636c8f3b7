# shellcheck shell=bash
# Part of gpu-check: the suites. Most run side by side, and a failure stops nothing. tests/cuda/run says which specs a
# suite has.

# start_specs NAME SUITE [VARIABLE=VALUE...]
start_specs() {
    start "$1" judge_specs $SUITE_LIMIT env OMP_NUM_THREADS=2 "${@:3}" tests/cuda/run "$rille" "$2" --output=TAP
}

# One at a time, since each takes about half of a small GPU's memory.
run_products() {
    local gemm
    for gemm in cublaslt own; do
        start "products:$gemm" judge_specs $SUITE_LIMIT env RILLE_CUDA_GEMM=$gemm RILLE_TEST_TINY="${tiny:+1}" \
            "$rille" test tests/cuda/products_spec.lua --output=TAP
        wait_for_all
    done
}

start_learning() {
    local gemm
    for gemm in cublaslt own; do
        start "$1:$gemm" judge_script $SUITE_LIMIT env OMP_NUM_THREADS=2 RILLE_CUDA_GEMM=$gemm \
            "$rille" run tests/bench/gpu_learning.lua cuda "${@:2}"
    done
}

start_suite() {
    local gemm tiles seeds=${RILLE_TEST_CASES:-${tiny:+1}}
    case $1 in
    kernels)
        for gemm in cublaslt own; do
            start_specs "$1:$gemm" "$1" RILLE_CUDA_GEMM=$gemm
        done
        for tiles in "${TILES[@]}"; do
            start_specs "$1:$tiles" "$1" RILLE_CUDA_GEMM=own RILLE_CUDA_TILES="$tiles"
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
    deadline=$((deadline + SUITE_LIMIT * patience))
    start_rank_suite "$1"
    wait_for_all
}
