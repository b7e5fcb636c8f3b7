# shellcheck shell=bash
# Part of gpu-check: stages in the background, each within its time.

# Ends a process and all that it started, whatever their groups: a stray one would slow the benchmarks. SIGKILL, since
# Rille answers SIGTERM by finishing its step, and a GPU that hangs never lets it.
end_tree() {
    local child
    kill -STOP "$1"
    grep -lsE "^PPid:\s+$1\$" /proc/[0-9]*/status | cut -d / -f 3 | while read -r child; do
        end_tree "$child"
    done
    kill -KILL "$1"
} 2>/dev/null

# start NAME JUDGE LIMIT COMMAND...: in the background, once there is room. It ends by the deadline, if one is set.
start() {
    local name=$1 judge=$2 limit=$(($3 * patience))
    shift 3
    while ((${#running[@]} >= MOST_JOBS)); do
        poll_jobs
    done
    if [[ $deadline ]] && ((limit > deadline - SECONDS)); then
        limit=$((deadline - SECONDS))
    fi
    if [[ $obstacle ]] || ((limit <= 0)); then
        skip "$name" "${obstacle:-no time was left}"
        return
    fi
    "$@" >"$work/$name.log" 2>&1 </dev/null &
    running[$!]="$name $judge $limit $SECONDS"
}

# Logs go into one file, which is easier to fetch from a remote host. Of a huge one, the ends are kept.
keep_log() {
    printf '\n#### %s\n' "$1"
    head --bytes=300000 "$work/$1.log"
    tail --bytes=+300001 "$work/$1.log" | tail --bytes=100000
} >>"$out/log.txt"

conclude() {
    local name judge limit began status=$2 detail result=FAILED
    read -r name judge limit began <<<"${running[$1]}"
    unset "running[$1]"
    keep_log "$name"
    detail=$("$judge" "$work/$name.log" "${status/stopped/0}")
    case $? in
    0) result=passed ;;
    3) result=INCOMPLETE ;;
    esac
    if [[ $status == stopped ]]; then
        detail="stopped after $((SECONDS - began)) of its $limit s; ${detail%, exit status 0}" result=INCOMPLETE
        ! has_findings "$work/$name.log" || result=FAILED
    fi
    record "$name" "$result" $((SECONDS - began)) "$detail"
}

# Waits a moment, and concludes the stages that have ended or whose time is up.
poll_jobs() {
    local id limit began
    sleep 0.2
    for id in "${!running[@]}"; do
        read -r _ _ limit began <<<"${running[$id]}"
        if ! kill -0 "$id"; then
            wait "$id"
            conclude "$id" $?
        elif ((is_interrupted || SECONDS - began >= limit)); then
            end_tree "$id"
            conclude "$id" stopped
        fi
    done
} 2>/dev/null # or the shell announces each job that was killed

# wait_for_all [SECONDS]: at most that long.
wait_for_all() {
    local end=${1:+$((SECONDS + $1 * patience))}
    while ((${#running[@]} > 0)) && [[ ! $end || $SECONDS -lt $end ]]; do
        poll_jobs
    done 2>/dev/null
}

interrupt() {
    is_interrupted=1
    wait_for_all
    record gpu-check INCOMPLETE "" "interrupted"
    finish
}
