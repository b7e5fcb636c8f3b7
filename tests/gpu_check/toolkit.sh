# shellcheck shell=bash
# Part of gpu-check: finding NVIDIA's libraries and tools.

# write_command FILE WORD...: a script that runs those words with its own arguments.
write_command() {
    printf '#!/usr/bin/env bash\nexec %s "$@"\n' "$(printf '%q ' "${@:2}")" >"$1"
    chmod +x "$1"
}

toolkits() {
    local nvcc
    nvcc=$(command -v nvcc) && dirname "$(dirname "$(readlink -f "$nvcc")")"
    printf '%s\n' ${CUDA_HOME:+"$CUDA_HOME"} ${CUDA_PATH:+"$CUDA_PATH"} /usr/local/cuda* /opt/cuda*
}

pip_packages() {
    "$python" -c 'import glob, nvidia; print(*(p for r in nvidia.__path__ for p in glob.glob(r + "/*")), sep="\n")'
} 2>/dev/null

# Prints the first file that has one of these paths within one of the folders on standard input.
first_file() {
    local folder path
    while read -r folder; do
        for path in "$@"; do
            [[ -f $folder/$path ]] && echo "$folder/$path" && return
        done
    done
}

# find_libraries LOG: those that a doctor's log misses. Rille alone gets a folder with only these in it. PyTorch must
# keep those that it came with.
find_libraries() {
    local name path
    while read -r name; do
        path=$(first_file "lib64/$name" "lib/$name" < <(toolkits && pip_packages))
        [[ $path ]] || continue
        echo "The loader does not find $name; using $path" | tee -a "$out/log.txt"
        mkdir -p "$work/libraries" && ln -s "$path" "$work/libraries/$name"
    done < <(sed -nE 's/.*(lib(cublasLt|nccl)\.so[.0-9]*): cannot open.*/\1/p' "$1")
    [[ -d $work/libraries ]] || return 0
    variables+=("LD_LIBRARY_PATH=$work/libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}")
    write_command "$work/rille" env "${variables[@]}" "$rille"
    rille=$work/rille
}
