# The control side of one command. POSIX sh; busybox is enough.
#
# A shell reads this from its standard input, and then the worker's calls to these functions. When
# that input ends before `release`, the worker has hung up or died, and the command is killed.
# Standard output carries events: `ready` or `lacks TOOL` from here, and the rest from launch.sh.
# $dir and $mark have been set.
# shellcheck disable=SC2154,SC2086 # The worker sets the variables, and lists of process ids are split.

for tool in cat grep mkdir mkfifo rm setsid; do
    command -v "$tool" >/dev/null || { echo "lacks $tool"; exit; }
done

# Every descendant bears the mark twice: in its environment, which it can clear, and as its limit on
# file locks, which Linux does not apply and which it cannot raise again.
kill_all() {
    rm -f "$dir/job"
    rounds=0
    while [ $((rounds += 1)) -le 100 ]; do
        marked=$(grep -lsF "$mark" /proc/[0-9]*/environ /proc/[0-9]*/limits) found=
        for file in $marked; do
            pid=${file#/proc/} && pid=${pid%/*}
            grep -qs '^State:.Z' "/proc/$pid/status" || found="$found $pid"
        done
        [ -n "$found" ] || break
        kill -s KILL $found
    done
}

finish() {
    [ -n "$released" ] || kill_all
    kill $helpers
    close_stdin
    drain
    exec 7<>"$dir/done"
    rm -rf "$dir"
}

# A pipe takes the job, so that its variables are in no file and no argument list.
offer() {
    printf '%s\n' "$1" >"$dir/job" &
    helpers="$helpers $!"
}

# Each of these opens a gate: a pipe that launch.sh waits to open.
close_stdin() { exec 5<>"$dir/eof"; }
drain() { exec 6<>"$dir/drain"; }
release() { released=1; echo released; exit; }

# NUMBER PID [GROUP]. On a terminal the command shares GROUP with launch.sh, which must not be killed.
signal() {
    if kill "-$1" "-$2"; then :
    elif [ -z "$3" ]; then kill "-$1" "$2"
    elif [ "$1" = 9 ]; then kill_all
    else kill "-$1" "-$3"
    fi
}

released='' helpers=
mkdir -m 700 "$dir" && mkfifo "$dir/job" "$dir/events" "$dir/eof" "$dir/drain" "$dir/done" || exit
trap finish EXIT
trap exit HUP PIPE TERM
# Standard error is kept open, as containerd ends the input when either output ends.
exec 4<>"$dir/events" 3>&2 2>/dev/null
cat <&4 &
helpers=$!
echo ready
