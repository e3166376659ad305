# Watches over one command, as the only command of a session. POSIX sh; busybox is enough.
#
# The arguments: a directory to make, the command's mark, the mark that ends its output, `pipes` or
# `terminal`, and for how many pauses of how many seconds the worker may be silent.
#
# The worker's calls come on standard input, as `SERIAL NAME ARGUMENT`. Output leaves as short lines
# of base64, since Daytona passes on only whole lines of text. An event is `!WORDS` and a newline,
# in one write, which may land inside such a line. Names begin with lh_, to miss the sandbox's own.
# shellcheck disable=SC2013,SC2086,SC2015 # Lists of process ids are split, and a failure takes the `||`.
lh_dir=$1 lh_mark=$2 lh_end=$3 lh_mode=$4 lh_pauses=$5 lh_pause=$6
exec 3<&0 4>&2 2>/dev/null
lh_say() { echo "!$*" >&4; }

# Descendants carry the mark in a variable, and in a limit that they cannot raise again. Opening the
# job lets go a launcher that still waits for it.
lh_kill() {
    true <>"$lh_dir/job"
    rm -f "$lh_dir/job"
    lh_round=0
    while [ $((lh_round += 1)) -le 100 ]; do
        set --
        for lh_file in $(grep -lF "$lh_mark" /proc/[0-9]*/limits /proc/[0-9]*/environ); do
            lh_process=${lh_file%/*}
            grep -q '^State:.Z' "$lh_process/status" || set -- "$@" "${lh_process#/proc/}"
        done
        [ $# -gt 0 ] || return 0
        kill -s KILL "$@"
    done
}

# A signal can come as the shell is already leaving, before the first line here has run. Its trap
# then takes the place of the earlier one, and so must do all the work itself.
lh_leave() {
    trap '' EXIT HUP PIPE TERM
    [ ! -p "$lh_dir/job" ] || lh_kill
    rm -rf "$lh_dir"
    exit
}

# Only this holds the command's input open, so that input ends by a call or after the command has.
lh_serve() {
    trap lh_leave EXIT HUP PIPE TERM
    [ "$lh_mode" = terminal ] || exec 8>"$lh_dir/in"
    lh_last=0
    while read -r lh_serial lh_call lh_argument; do
        case $lh_call in run | feed)
            # `read` would take it a byte at a time. The dot shows that it is whole.
            lh_data=$(dd bs="$lh_argument" count=1 iflag=fullblock)
            case $lh_data in *.) lh_data=${lh_data%.} ;; *) exit ;; esac
        esac
        # The worker repeats a call whose answer it has missed.
        [ "$lh_serial" -gt "$lh_last" ] || continue
        lh_last=$lh_serial
        true >"$lh_dir/heard"
        case $lh_call in
        # Through a pipe, so that the command's variables are in no file and no argument list.
        run) (exec 8>&-; echo "$lh_data" | base64 -d >"$lh_dir/job" &) ;;
        feed) ({ echo "$lh_data" | base64 -d >&8; lh_say fed; } &) ;;
        close) exec 8>&- ;;
        signal) kill "-${lh_argument% *}" "-${lh_argument#* }" || kill "-${lh_argument% *}" "${lh_argument#* }" ;;
        kill) lh_kill; lh_say killed ;;
        grant) echo >&7 ;;
        ping) lh_say pong ;;
        esac
    done
}

# Pauses are counted, not time, as a capture freezes the sandbox.
lh_watch() {
    lh_silent=0
    while [ "$lh_silent" -le "$lh_pauses" ] && sleep "$lh_pause"; do
        lh_silent=$((lh_silent + 1))
        if [ -e "$lh_dir/heard" ]; then rm -f "$lh_dir/heard"; lh_silent=0; fi
    done
    kill "$lh_server"
}

# One read takes all that a pipe holds. After each MiB it needs a grant, as Daytona's log would take
# any amount.
lh_pump() {
    lh_sent=0
    while lh_data=$(dd bs=1048576 count=1 | base64) && [ -n "$lh_data" ]; do
        echo "$lh_data"
        echo '!read'
        if [ $((lh_sent += ${#lh_data} + 256)) -ge 1048576 ]; then
            echo '!spent'
            read -r lh_sent <&7
            lh_sent=0
        fi
    done
}

for lh_tool in base64 cat dd grep mkdir mkfifo rm setsid sleep; do
    command -v $lh_tool >/dev/null || { lh_say lacks $lh_tool; exit; }
done
mkdir -m 700 "$lh_dir" && cd "$lh_dir" && mkfifo job in out err events grants gate && cd / ||
    { lh_say lacks 'a writable /tmp'; exit; }
exec 7<>"$lh_dir/grants" 9<>"$lh_dir/gate"
printf '\n\n\n' >&7
lh_serve <&3 &
lh_server=$!
lh_watch >/dev/null 3<&- 4>&- 9>&- &
lh_helpers=$!

if [ "$lh_mode" = terminal ]; then
    cat <>"$lh_dir/events" >&4 &
    lh_helpers="$lh_helpers $!"
    lh_say ready
else
    lh_pump <"$lh_dir/out" &
    lh_helpers="$lh_helpers $!"
    lh_pump <"$lh_dir/err" >&4 &
    lh_helpers="$lh_helpers $!"
    exec 5>"$lh_dir/out" 6>"$lh_dir/err"
    lh_say ready
    # In the foreground, since a shell makes its background jobs deaf to SIGINT.
    (exec <"$lh_dir/in" >&5 2>&6 3<&- 5>&- 6>&- 7>&- 9>&-; eval "$(cat "$lh_dir/job")")
    # Children outlive the session, and would die of SIGPIPE. When it has gone, this reads for them.
    setsid sh -c '{ read -r line <&9; cat <&5 & exec cat <&6; } &' \
        5<"$lh_dir/out" 6<"$lh_dir/err" 9<"$lh_dir/gate" </dev/null >/dev/null 3<&- 4>&- 7>&-
    printf %s "$lh_end" >&5
    printf %s "$lh_end" >&6
fi
wait "$lh_server"
kill $lh_helpers
