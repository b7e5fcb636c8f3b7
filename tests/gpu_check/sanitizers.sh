# shellcheck shell=bash
# Part of gpu-check: the kernels' specs under compute-sanitizer.

# The rows of the op table whose kernels share memory or wait for each other, apart from matmul and attention.
readonly NORMS=rms_norm,rms_norm_backward,layer_norm,layer_norm_backward,adaptive_norm,norm_rope
readonly LAYERS=short_conv_backward,delta_rule,route,grouped_matmul,grouped_outer,int8_matmul
readonly FOLDS=reduce,$NORMS,$LAYERS,gated_add_backward,flow_step,token_logprobs,divergence,sample,scatter,gae
# cuBLASLt's kernels synchronise in ways that only memcheck follows.
readonly LIBRARY_KERNELS='regex=nvjet|cublas|cutlass|xmma'

# start_sanitized NAME TOOL [busted options]. The tool is given the program itself: no script comes between them, and
# with GOMP_SPINCOUNT set the program does not start itself anew. Rille checks the status of each API call.
# Each instance takes a port, and by default there are only 10.
start_sanitized() {
    local name=$1 tool=$2 gemm=cublaslt
    local options=(--tool "$tool" --error-exitcode 99 --print-limit 20 --report-api-errors no --max-connections 64)
    if [[ $tool != memcheck ]]; then
        gemm=own options+=(--kernel-name-exclude "$LIBRARY_KERNELS")
    fi
    write_command "$work/$name" env "${variables[@]}" GOMP_SPINCOUNT=4000 OMP_NUM_THREADS=1 RILLE_CUDA_CACHE=off \
        RILLE_CUDA_GEMM=$gemm "$sanitizer" "${options[@]}" "$program"
    start "$name" judge_sanitizer $SANITIZER_LIMIT tests/cuda/run "$work/$name" kernels --output=TAP "${@:3}"
}

find_sanitizer() {
    sanitizer=$(command -v compute-sanitizer || toolkits | first_file {bin,compute-sanitizer}/compute-sanitizer)
    program=$("$rille" -e 'print(require("luv").exepath())')
    variables+=("LUA_PATH=$("$rille" -e 'print(package.path)')" "LUA_CPATH=$("$rille" -e 'print(package.cpath)')")
}

# The table is split among processes, more finely for racecheck, which is by far the slowest.
start_sanitizer() {
    local row large=matmul,attention,attention_backward
    if [[ $obstacle || ! $sanitizer ]]; then
        skip "$1" "${obstacle:-there is no compute-sanitizer in PATH or in a CUDA toolkit}"
    elif [[ $1 == racecheck ]]; then
        for row in ${large//,/ }; do
            start_sanitized "$1:$row" "$1" --tags="$row\$" # a tag is a Lua pattern
        done
        start_sanitized "$1:folds" "$1" --tags=$FOLDS
    elif [[ $1 == synccheck ]]; then
        start_sanitized "$1" "$1" --tags=$large,$FOLDS
    else
        start_sanitized "$1:products" "$1" --tags=$large
        start_sanitized "$1:others" "$1" --exclude-tags=$large
    fi
}
