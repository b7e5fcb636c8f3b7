# shellcheck shell=bash
# Part of gpu-check: the results, and the report of them.

record() {
    local name=$1 result=$2 seconds=$3 detail=${4//|/\/}
    results+=("$result")
    rows+=("| $name | $result | $seconds | $detail |")
    printf '%-30s %-10s %s\n' "$name" "$result" "$detail"
    # A host that kills the check at a limit of its own still leaves the results so far.
    { write_report && echo "The check had not ended when this was written."; } >"$out/report.md"
}

skip() {
    record "$1" SKIPPED "" "$2"
}

count() {
    printf '%s\n' "${results[@]}" | grep -cx "$1"
}

describe_machine() {
    echo "$(date --utc '+%F %R UTC'), $(nproc) processors$(timeout 5 nvidia-smi --format=csv,noheader \
        --query-gpu=name,driver_version 2>/dev/null | sed -n '1s/\(.*\), /, \1, driver /p')."
}

write_report() {
    echo "# gpu-check"
    echo
    echo "$machine"
    echo
    cat "$work/tables.md" 2>/dev/null
    printf '%s\n' "## Stages" "" "| Stage | Result | Seconds | Detail |" "|---|---|---|---|" "${rows[@]}" ""
    [[ $model ]] || ! is_chosen default-task || printf '%s\n\n' "The default task was not run: it needs --model."
    if ((gpus == 1)) && { is_chosen ranks || is_chosen layouts; }; then
        printf '%s\n\n' "Only one GPU was found, so nothing went between GPUs: that needs a host with two or more."
    fi
    echo "$(count passed) passed, $(count FAILED) failed, $(count INCOMPLETE) incomplete, $(count SKIPPED) skipped," \
        "in $SECONDS s"
}

finish() {
    write_report >"$out/report.md"
    printf '\nThe report follows. It is in %s, with the logs.\n\n' "$out"
    cat "$out/report.md"
    (($(count FAILED) == 0)) || exit 1
    (($(count passed) == ${#results[@]})) || exit 3
    exit 0
}
