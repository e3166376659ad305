# Watches over one detached command, in a session of its own. POSIX sh; busybox is enough.
#
# Arguments: the command's directory, its program's name, its timeout in seconds or 0, its argv.
# Standard output is a pipe to the starter, which waits for it to close. Variables here begin with
# lh_, so as not to overwrite those that the command inherits.
lh_dir=$1 lh_program=$2 lh_timeout=$3
shift 3
exec 3>&1 >/dev/null

# The link takes the id and says who took it in one step, so twice starts it once.
mkdir -p "$lh_dir" && ln -s "$$" "$lh_dir/supervisor" || exit 0
printf '%s %s\n' "$(date +%s)" "$lh_program" >"$lh_dir/about"
mkfifo "$lh_dir/stdout" "$lh_dir/stderr" "$lh_dir/launched" || exit 1

# Copies a stream into files named by the offset of their first byte, and keeps the newest nine.
# dd is the one tool that neither buffers its output nor reads more than it writes.
keep() {
    lh_name=$lh_dir/$1 lh_start=0 lh_size=0
    set -- 0
    while :; do
        if ! dd bs=65536 count=64 >>"$lh_name.$lh_start"; then
            # Output was lost. A rename says so even on a full disk, and the command runs on.
            mv "$lh_name" "$lh_dir/damaged"
            exec cat
        fi
        lh_before=$lh_size lh_size=$(($(wc -c <"$lh_name.$lh_start")))
        [ "$lh_size" -gt "$lh_before" ] || break
        [ "$lh_size" -ge 8388608 ] || continue
        lh_start=$((lh_start + lh_size)) lh_size=0
        set -- "$@" "$lh_start"
        if [ $# -gt 9 ]; then
            rm -f "$lh_name.$1"
            shift
        fi
    done
    rm -f "$lh_name"
}
(exec 3>&- <"$lh_dir/stdout"; keep stdout) &
(exec 3>&- <"$lh_dir/stderr"; keep stderr) &

# Kills the command's process group, and whatever has left that but still bears its mark.
time_out() {
    : >"$lh_dir/timed-out"
    kill -s KILL -- "-$(cat "$lh_dir/pid")" || kill -s KILL "-$(cat "$lh_dir/pid")"
    for lh_round in 1 2 3 4 5 6 7 8 9 10; do
        lh_marked=$(grep -lF "LEASEHOLD_EXEC=$lh_dir/" /proc/[0-9]*/environ | cut -d/ -f3)
        [ -n "$lh_marked" ] || break
        kill -s KILL $lh_marked
    done
}
if [ "$lh_timeout" != 0 ]; then
    (
        exec 3>&-
        sleep "$lh_timeout" &
        trap 'kill $!; exit' TERM
        wait $! && trap '' TERM && time_out
    ) &
    lh_timer=$!
fi

# In the foreground, since a shell makes its background jobs deaf to SIGINT. The inner shell lets
# the starter go, and gives the command the PATH and TMPDIR that these scripts could not run with.
lh_launch='echo $$ >"$0/pid"; exec 3>&-
[ -z "${LEASEHOLD_PATH+set}" ] || export PATH="$LEASEHOLD_PATH"
[ -z "${LEASEHOLD_TMPDIR+set}" ] || export TMPDIR="$LEASEHOLD_TMPDIR"
unset LEASEHOLD_PATH LEASEHOLD_TMPDIR
exec "$@"'
# This cat alone holds the starter's pipe from here on, until the command has its pid.
cat "$lh_dir/launched" &
exec 3>&-
(
    exec 3>"$lh_dir/launched" >"$lh_dir/stdout" 2>"$lh_dir/stderr"
    export LEASEHOLD_EXEC="$lh_dir/"
    exec setsid sh -c "$lh_launch" "$lh_dir" "$@"
)
lh_status=$?

if [ -n "$lh_timer" ]; then
    kill "$lh_timer"
    wait "$lh_timer"
fi
# A child that outlives the command may hold its output open, so this wait has a limit.
lh_round=0
while { [ -p "$lh_dir/stdout" ] || [ -p "$lh_dir/stderr" ]; } && [ $lh_round -lt 100 ]; do
    sleep 0.02
    lh_round=$((lh_round + 1))
done
ln -s "$lh_status" "$lh_dir/status"
