# shellcheck shell=bash
# Part of gpu-check: what a stage's log says of it.

# How the doctor's line for each of its smoke tests begins.
readonly SMOKE_TEST='\b(kernel|product|graph):'

# A judge takes a log and an exit status. It prints what there is to say, and returns 0 for a pass, 3 for work that
# did not all run, and 1 for a failure.
judge_script() {
    grep . "$1" | tail -n 1 | cut -c 1-300
    (($2 == 0))
}

judge_step() {
    judge_script "$@" || return
    ! grep -q ' was left out: ' "$1" || return 3
}

judge_specs() {
    local good bad pending
    pending=$(grep -c '^ok .*# SKIP' "$1") bad=$(grep -c '^not ok ' "$1")
    good=$(($(grep -c '^ok ' "$1") - pending))
    echo -n "$good passed, $bad failed"
    ((pending == 0)) || echo -n ", $pending pending"
    if ((bad > 0)); then
        echo -n ": $(grep -m 3 '^not ok ' "$1" | sed 's/^not ok [0-9]* - //' | cut -c 1-90 | paste -sd ';')"
        return 1
    elif (($2 != 0 || good == 0)); then
        echo -n ", exit status $2"
        return 1
    fi
    ((pending == 0)) || return 3
}

judge_sanitizer() {
    local summary
    if grep -m 1 -oE 'Device not supported|No attachable process found' "$1"; then
        return 3
    fi
    summary=$(grep -oE '(ERROR|RACECHECK) SUMMARY: .*' "$1" | head -n 1)
    echo -n "${summary:-no summary from compute-sanitizer}; "
    judge_specs "$@" || return
    [[ $summary == *"SUMMARY: 0 "* ]]
}

judge_doctor() {
    { sed -n 's/.*cuda: //p' "$1" && sed -nE "s/.*($SMOKE_TEST .*)/\\1/p" "$1"; } | paste -sd ';' | sed 's/; */; /g' | grep . ||
        judge_script "$@"
    (($2 == 0)) && grep -q 'cuda: available' "$1" && (($(grep -cE "$SMOKE_TEST passed" "$1") == 3))
}

judge_ranks() {
    if ((gpus > 1)); then echo -n "on up to $gpus GPUs: "; else echo -n "on ONE GPU only: "; fi
    judge_specs "$@"
}

# Running out of time is no failure unless something had gone wrong by then.
has_findings() {
    grep -qE '^(not ok |\*\*Failed|========= +(Invalid|Uninitialized|Error|Warning|Barrier))' "$1" ||
        grep -qE "^ +($SMOKE_TEST failed|cuda: missing)" "$1"
}
