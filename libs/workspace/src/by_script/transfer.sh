# The sandbox's half of a transfer. POSIX sh; busybox is enough.
#
# The argument is `pack` or `unpack`. Every path is `.` or begins with `./`, and the worker has
# checked it. The exit code 66 means that the path on standard error is missing.

set -e
umask 022
export LC_ALL=C
# GNU tar would read a backslash in a name as an escape.
export TAR_OPTIONS=--no-unquote

present() { [ -e "$1" ] || [ -L "$1" ]; }
real_dir() { [ ! -L "$1" ] && [ -d "$1" ]; }
# Whether a directory is there, with no symlink on the way to it.
reachable() { [ "$1" = . ] || { real_dir "$1" && reachable "${1%/*}"; }; }
missing() { printf %s "$1" >&2; exit 66; }

go_to() {
    reachable "$1" || missing "$1"
    cd "$1"
}

# A file with several names gets an archive to itself, where tar cannot turn it into a link.
pack() {
    for path; do reachable "${path%/*}" && present "$path" || missing "$path"; done
    find "$@" ! -type d -links +1 \( -type f -o -type l \) -exec sh -c 'for file; do tar -cf - "$file" || exit; done' sh {} +
    find "$@" \( -type d -o -links 1 \( -type f -o -type l \) \) -exec tar -cf - --no-recursion {} +
}

make_and_go_to() {
    [ "$1" != . ] || return 0
    make_and_go_to "${1%/*}"
    mkdir "./${1##*/}" 2>/dev/null || :
    go_to "./${1##*/}"
}

# Runs a command that changes the directory $1, which may be read-only.
within() {
    if [ -w "$1" ]; then shift; "$@"; return; fi
    chmod u+w "$1"
    (shift; "$@")
    chmod u-w "$1"
}

# DIRECTORY PATH...
delete() { if reachable "$1"; then within "$1" delete_from "$@"; fi; }
delete_from() {
    shift
    for path; do if real_dir "$path"; then rmdir "$path" 2>/dev/null || :; fi; done
    for path; do shift; real_dir "$path" || set -- "$@" "$path"; done
    rm -f "$@"
}

# Makes way for what is staged for a directory, and moves it in: a rename for each file, or for each
# directory that is new.
merge() {
    for staged in "$stage/tree/$1"/..?* "$stage/tree/$1"/.[!.]* "$stage/tree/$1"/*; do
        target=$1/${staged##*/}
        if ! present "$staged" || ! present "$target"; then :
        elif ! real_dir "$target"; then [ ! -L "$target" ] && ! real_dir "$staged" || rm "$target"
        elif real_dir "$staged"; then within "$target" merge "$target"
        else rmdir "$target"
        fi
    done
    export into="$1/"
    find "$stage/tree/$1" -mindepth 1 -maxdepth 1 -exec sh -c 'exec mv -f "$@" "$into"' mv {} +
    [ "$1" = . ] || rmdir "$stage/tree/$1"
}

# The archive holds `tree/`, and then `plan` and `sealed` if the caller's archive was whole.
unpack() {
    for stage in "$PWD"/.leasehold-stage-pod-*; do
        [ -d "/proc/${stage##*-}" ] && [ "${stage##*-}" != $$ ] || rm -rf "$stage"
    done
    stage=$PWD/.leasehold-stage-pod-$$
    trap 'rm -rf "$stage"' EXIT
    mkdir "$stage" "$stage/tree"
    tar -xmopf - -C "$stage"
    [ -e "$stage/sealed" ]
    . "$stage/plan"
}

if [ "$1" = unpack ]; then unpack; else eval "$(cat)"; fi
