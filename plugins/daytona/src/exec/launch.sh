# Starts one command, on supervise.sh's pipes or on a terminal, and reports on descriptor 4.
#
# The arguments are the command's. The lines before these have set $lh_dir, $lh_mark, $lh_end,
# $lh_cwd and the function lh_export.
# shellcheck disable=SC2154,SC3045 # The worker sets the variables, and `ulimit` may fail.

lh_exists() (
    set -f
    IFS=:
    case $1 in */*) [ -f "$1" ] && [ -x "$1" ]; exit ;; esac
    for lh_place in $PATH; do
        if [ -f "${lh_place:-.}/$1" ] && [ -x "${lh_place:-.}/$1" ]; then exit 0; fi
    done
    exit 1
)

lh_start() {
    # Linux does not apply the limit on file locks, so it can carry the mark. Shells name it apart.
    ulimit -x "$lh_mark" || ulimit -w "$lh_mark"
    lh_setsid=$(command -v setsid)
    read -r lh_group _ </proc/self/stat
    cd "$lh_cwd" || { echo '!no-cwd' >&4; exit; }
    lh_export
    export LEASEHOLD_COMMAND="$lh_mark"
    lh_exists "$1" || { echo '!no-program' >&4; exit; }
    # A kill removes the job, and may have come before there was a mark to find.
    [ -p "$lh_dir/job" ] || exit 137
    # A terminal's command stays in this shell's process group, which is the foreground.
    if [ -t 0 ]; then lh_group=$$; else set -- "$lh_setsid" -- "$@"; fi
    echo "!started $lh_group" >&4
    exec "$@" 2>&3 3>&- 4>&- 9<&-
}

exec 3>&2 2>/dev/null
if [ -t 0 ]; then
    exec 4>"$lh_dir/events" 9<"$lh_dir/gate"
    trap : HUP INT QUIT TERM USR1 USR2
    # What came before is the prompt of Daytona's own shell.
    printf %s "$lh_end"
fi
(lh_start "$@")
lh_status=$?
rm -f "$lh_dir/job"
echo "!exited $lh_status" >&4
if [ -t 0 ]; then
    trap '' HUP INT QUIT TERM USR1 USR2
    printf %s "$lh_end"
    # Daytona drops what is still on its way when the terminal's shell ends.
    read -r _ <&9
fi
