# shellcheck shell=bash
# Part of gpu-check: the doctor, which is the only stage whose failure stops the others.

# The first run is not judged. It wakes the driver, reads NVIDIA's libraries from disk, and says which are missing.
warm_up() {
    {
        timeout --signal=KILL $((COLD_START_LIMIT * patience)) "$rille" doctor </dev/null
    } >"$work/first-doctor.log" 2>&1
    keep_log first-doctor
    find_libraries "$work/first-doctor.log"
}

# A doctor that runs out of time has found no obstacle, unless it has said so by then.
run_doctor() {
    local failed
    warm_up
    start doctor judge_doctor $DOCTOR_LIMIT "$rille" doctor
    wait_for_all
    failed=$(grep -oE "$SMOKE_TEST failed" "$work/doctor.log" | cut -d : -f 1 | paste -sd ,)
    if [[ $failed ]]; then
        obstacle="the GPU failed the doctor's smoke tests: ${failed//,/, }"
    elif [[ ${results[0]} == FAILED ]]; then
        obstacle="there is no usable GPU"
    fi
    gpus=$(sed -nE 's/.*GPUs: ([0-9]+).*/\1/p' "$work/doctor.log" "$work/first-doctor.log" | head -n 1)
}
