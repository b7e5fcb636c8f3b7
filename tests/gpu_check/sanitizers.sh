# shellcheck shell=bash
# Part of gpu-check: the kernels' specs under compute-sanitizer.

# The rows of the op table whose kernels have several sizes of tile.
readonly TILED=attention,matmul,int8_matmul
# The other rows whose kernels share memory or wait for each other, apart from attention_backward.
readonly NORMS=rms_norm,rms_norm_backward,layer_norm,layer_norm_backward,adaptive_norm,norm_rope
readonly LAYERS=short_conv_backward,delta_rule,route,grouped_matmul,grouped_outer
readonly FOLDS=reduce,$NORMS,$LAYERS,gated_add_backward,flow_step,token_logprobs,divergence,sample,scatter,gae
# cuBLASLt's kernels synchronise in ways that only memcheck follows.
readonly LIBRARY_KERNELS='regex=nvjet|cublas|cutlass|xmma'

# start_sanitized NAME TOOL GEMM TILES [busted options]. The tool is given the program itself: no script comes between
# them, and with GOMP_SPINCOUNT set the program does not start itself anew. Rille checks the status of each API call.
# Each instance takes a port, and by default there are only 10.
start_sanitized() {
    local name=$1 tool=$2 gemm=$3 tiles=$4
    local options=(--tool "$tool" --error-exitcode 99 --print-limit 20 --report-api-errors no --max-connections 64)
    if [[ $tool != memcheck ]]; then
        options+=(--kernel-name-exclude "$LIBRARY_KERNELS")
    fi
    write_command "$work/$name" env "${variables[@]}" GOMP_SPINCOUNT=4000 OMP_NUM_THREADS=1 RILLE_CUDA_CACHE=off \
        RILLE_CUDA_GEMM="$gemm" RILLE_CUDA_TILES="$tiles" "$sanitizer" "${options[@]}" "$program"
    start "$name" judge_sanitizer $SANITIZER_LIMIT tests/cuda/run "$work/$name" kernels --output=TAP "${@:5}"
}

find_sanitizer() {
    sanitizer=$(command -v compute-sanitizer || toolkits | first_file {bin,compute-sanitizer}/compute-sanitizer)
    program=$("$rille" -e 'print(require("luv").exepath())')
    variables+=("LUA_PATH=$("$rille" -e 'print(package.path)')" "LUA_CPATH=$("$rille" -e 'print(package.cpath)')")
}

# A list of rows as busted's tags, which are Lua patterns that need only match a name's start.
exactly() {
    echo "${1//,/\$,}\$"
}

# The decode size is attention's alone. racecheck is by far the slowest, so there each row has a process.
start_sanitizer_on_tiles() {
    local tool=$1 tiles rows row
    for tiles in "${TILES[@]}"; do
        rows=$TILED
        [[ $tiles != decode ]] || rows=attention
        if [[ $tool == racecheck ]]; then
            for row in ${rows//,/ }; do
                start_sanitized "$tool:$row:$tiles" "$tool" own "$tiles" --tags="$(exactly "$row")"
            done
        else
            start_sanitized "$tool:$tiles" "$tool" own "$tiles" --tags="$(exactly "$rows")"
        fi
    done
}

start_sanitizer() {
    if [[ $obstacle || ! $sanitizer ]]; then
        skip "$1" "${obstacle:-there is no compute-sanitizer in PATH or in a CUDA toolkit}"
        return
    fi
    start_sanitizer_on_tiles "$1"
    case $1 in
    memcheck)
        start_sanitized "$1:cublaslt" "$1" cublaslt "" --tags="$(exactly matmul)"
        start_sanitized "$1:others" "$1" cublaslt "" --exclude-tags="$(exactly $TILED)"
        ;;
    initcheck) start_sanitized "$1:others" "$1" own "" --exclude-tags="$(exactly $TILED)" ;;
    *)
        start_sanitized "$1:attention_backward" "$1" own "" --tags=attention_backward
        start_sanitized "$1:folds" "$1" own "" --tags=$FOLDS
        ;;
    esac
}
