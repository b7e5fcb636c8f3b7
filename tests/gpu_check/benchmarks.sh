# shellcheck shell=bash
# Part of gpu-check: the benchmarks. Each has the GPU to itself, and adds its tables to the report.

run_step_benchmark() {
    start step judge_step $FIRST_BENCHMARK_LIMIT "$rille" run tests/bench/gpu_step.lua "$work/tables.md" ${tiny:+tiny}
    wait_for_all
}

# The import also brings the peers' files into the page cache, while the GPU may be busy with the suites.
start_importing_peers() {
    timeout --signal=KILL $((SUITE_LIMIT * patience)) "$python" -c \
        'import safetensors, torch; from transformers import LlamaForCausalLM' >"$work/peers.log" 2>&1 </dev/null &
    importer=$!
}

# run_benchmarks NAME LIMIT MEASUREMENT...: those of tests/bench/gpu.py, beside PyTorch.
run_benchmarks() {
    local name=$1 limit=$2
    if [[ $importer ]]; then
        wait "$importer" 2>/dev/null
        has_peers=$(($? == 0)) importer=""
        ((has_peers)) || keep_log peers
    fi
    if [[ ! $obstacle ]] && ((!has_peers)); then
        skip "$name" "$python did not import PyTorch and transformers (see --python): $(tail -n 1 "$work/peers.log")"
        return
    fi
    start "$name" judge_script "$limit" "$python" -u tests/bench/gpu.py --rille "$rille" \
        --report "$work/tables.md" ${tiny:+"$tiny"} --only "${@:3}"
    wait_for_all
}
