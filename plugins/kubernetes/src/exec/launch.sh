# The side of one command that has its streams. POSIX sh; busybox is enough.
#
# The arguments are the command's. $lh_dir, $lh_mark, $lh_end, $lh_cwd and the function lh_export have
# been set. Names begin with lh_, so as not to meet the command's variables.
#
# A cluster drops output that is still on its way when an exec ends. So the end of the output is
# marked with $lh_end, and this shell stays until the worker has read that far.
# shellcheck disable=SC2154,SC3045 # The worker sets the variables, and `ulimit` may fail.

exec 9<>"$lh_dir/events" || exit
lh_await() { true <"$lh_dir/$1"; } 2>/dev/null

# Sets lh_kills to how often the kernel has killed for lack of memory, under cgroup v2 or v1.
lh_count_kills() {
    lh_kills=0
    for lh_file in /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control; do
        [ -r "$lh_file" ] || continue
        while read -r lh_key lh_value; do
            [ "$lh_key" != oom_kill ] || lh_kills=$lh_value
        done <"$lh_file"
    done
}

lh_is_program() {
    case $1 in */*) [ -f "$1" ] && [ -x "$1" ]; return ;; esac
    lh_rest=$PATH:
    while [ -n "$lh_rest" ]; do
        lh_first=${lh_rest%%:*} lh_rest=${lh_rest#*:}
        lh_is_program "${lh_first:-.}/$1" && return
    done
}

lh_refuse() { echo "$1" >&9; exit; }

# Becomes the command.
lh_become() {
    { ulimit -x "$lh_mark" || ulimit -w "$lh_mark"; } 2>/dev/null
    read -r lh_pid lh_rest </proc/self/stat
    cd "$lh_cwd" || lh_refuse no-cwd
    # A pod of version 0.1.0 names none, and its image may leave the agent only /tmp.
    export LEASEHOLD_AGENT_HOME="${LEASEHOLD_AGENT_HOME:-$HOME}"
    lh_export
    export LEASEHOLD_COMMAND="$lh_mark"
    lh_is_program "$1" || lh_refuse no-program
    # The job is removed by a kill, which may have come before there was a mark to find.
    [ -p "$lh_dir/job" ] || exit 137
    echo "started $lh_pid $lh_group" >&9
    exec ${lh_setsid:+"$lh_setsid"} ${lh_setsid:+--} "$@" 2>&8 3<&- 4>&- 8>&- 9>&-
}

# In the foreground, since a shell makes its background jobs deaf to SIGINT.
lh_run() {
    lh_count_kills
    lh_kills_before=$lh_kills
    # What this shell says of a death by a signal is not the command's output.
    { (lh_become "$@"); lh_code=$?; } 8>&2 2>/dev/null
    trap '' HUP INT QUIT TERM USR1 USR2
    lh_count_kills
    echo "exited $lh_code $((lh_kills - lh_kills_before))" >&9
    lh_await drain
    printf %s "$lh_end"
    [ -t 0 ] || printf %s "$lh_end" >&2
}

# Passes input on. A lost connection ends that too, so a live worker must confirm the end.
lh_feed() {
    cat 2>/dev/null
    echo fed >&9
    lh_await eof
}

# Passes output on. Afterwards it discards that of children, which would otherwise die of SIGPIPE.
lh_relay() {
    exec 3<&0 4>&- 9>&-
    cat <&3 2>/dev/null &
    lh_await 'done'
    kill $! 2>/dev/null
    cat <&3 >/dev/null 2>&1 &
}

if [ -t 0 ]; then
    lh_group=$$ lh_setsid=
    export TERM=xterm-256color
    trap : HUP INT QUIT TERM USR1 USR2
    lh_run "$@"
    lh_await 'done'
else
    lh_group='' lh_setsid=$(command -v setsid)
    lh_feed | { lh_run "$@" 2>&1 >&4 | lh_relay >&2; } 4>&1 | lh_relay
fi
