# Starts, reports on, reads and signals detached commands. POSIX sh; busybox is enough.
#
# Arguments: a verb, the lease's id, and the verb's own. Exit codes: 3 for an unknown exec id, 4 for
# a missing program, 5 for too many commands. The files are written by supervise.sh.
lh_verb=$1 lh_all=${TMPDIR:-/tmp}/leasehold-execs
lh_root=$lh_all/$2
shift 2

is_supervised() {
    lh_pid=$(readlink "$1/supervisor")
    if [ -d /proc/self ]; then
        # After a restart of the sandbox, the number may be another process's.
        # Busybox's grep reads a line only up to its first NUL.
        tr '\0' '\n' 2>/dev/null <"/proc/$lh_pid/cmdline" | grep -qF "$1"
    else
        kill -0 "$lh_pid" 2>/dev/null
    fi
}

# Sets lh_first and lh_end to the offsets between which a stream is kept.
measure() {
    lh_first= lh_last=0 lh_end=0
    for lh_file in "$1".[0-9]*; do
        [ -e "$lh_file" ] || continue
        lh_start=${lh_file##*.}
        [ -n "$lh_first" ] && [ "$lh_first" -le "$lh_start" ] || lh_first=$lh_start
        [ "$lh_last" -ge "$lh_start" ] || lh_last=$lh_start
    done
    [ -z "$lh_first" ] || lh_end=$((lh_last + $(wc -c <"$1.$lh_last")))
    lh_first=${lh_first:-0}
}

# Sets lh_line. The state is read before the sizes, so that a finished command's are complete.
look() {
    if [ ! -L "$1/status" ] && is_supervised "$1"; then
        lh_state=running
    else
        lh_state=$(readlink "$1/status") || lh_state=lost
        [ ! -e "$1/damaged" ] || lh_state=lost
    fi
    [ -e "$1/timed-out" ] && lh_line="$lh_state 1" || lh_line="$lh_state 0"
    measure "$1/stdout"
    lh_line="$lh_line $lh_first $lh_end" lh_stdout_end=$lh_end
    measure "$1/stderr"
    lh_about=0
    [ ! -s "$1/about" ] || read -r lh_about <"$1/about"
    lh_line="${1##*/} $lh_line $lh_first $lh_end $lh_about"
}

report() {
    look "$1"
    printf '%s\n' "$lh_line"
}

case $lh_verb in
list)
    for lh_dir in "$lh_root"/*; do
        [ ! -L "$lh_dir/supervisor" ] || report "$lh_dir"
    done
    exit 0
    ;;
start) # ID SUPERVISOR_SCRIPT PROGRAM TIMEOUT ARGV...
    lh_dir=$lh_root/$1 lh_script=$2
    shift 2
    if [ ! -L "$lh_dir/supervisor" ]; then
        (PATH=${LEASEHOLD_PATH-$PATH} && command -v -- "$3" >/dev/null) || exit 4
        [ "$(ls "$lh_root" 2>/dev/null | wc -l)" -lt 1000 ] || exit 5
        # What earlier leases of a kept sandbox left behind.
        for lh_old in "$lh_all"/*/*; do
            case $lh_old in "$lh_root"/*) continue ;; esac
            [ ! -d "$lh_old" ] || is_supervised "$lh_old" || rm -rf "$lh_old"
        done
        # The second setsid finds itself a leader, and forks: that detaches without an `&`.
        : "$(setsid setsid sh -c "$lh_script" leasehold-exec "$lh_dir" "$@" </dev/null 2>/dev/null)"
        if [ ! -L "$lh_dir/supervisor" ]; then
            echo "it needs setsid, and a writable ${TMPDIR:-/tmp}" >&2
            exit 1
        fi
    fi
    report "$lh_dir"
    exit 0
    ;;
esac

lh_dir=$lh_root/$1
[ -L "$lh_dir/supervisor" ] || exit 3
case $lh_verb in
get) report "$lh_dir" ;;
await) # ID STDOUT_OFFSET STDERR_OFFSET: report once there is news, or after about 10 s.
    lh_round=0
    while look "$lh_dir" && [ "$lh_state" = running ] && [ "$lh_stdout_end" -le "$2" ] &&
        [ "$lh_end" -le "$3" ] && [ $lh_round -lt 50 ]; do
        sleep 0.2
        lh_round=$((lh_round + 1))
    done
    printf '%s\n' "$lh_line"
    ;;
read) # ID STREAM OFFSET LIMIT ENCODER: what one file has from there on. Nothing if it is gone.
    lh_best=-1
    for lh_file in "$lh_dir/$2".[0-9]*; do
        lh_start=${lh_file##*.}
        [ -e "$lh_file" ] && [ "$lh_start" -le "$3" ] && [ "$lh_start" -gt "$lh_best" ] && lh_best=$lh_start
    done
    tail -c "+$(($3 - lh_best + 1))" "$lh_dir/$2.$lh_best" 2>/dev/null | head -c "$4" | "$5"
    ;;
signal) # ID NAME
    if [ ! -L "$lh_dir/status" ] && is_supervised "$lh_dir"; then
        lh_group=-$(cat "$lh_dir/pid")
        kill -s "$2" -- "$lh_group" 2>/dev/null || kill -s "$2" "$lh_group" 2>/dev/null || :
    fi
    ;;
esac
