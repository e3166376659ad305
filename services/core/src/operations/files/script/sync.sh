#!/bin/sh
# Sync for a sandbox where the agent cannot run. It needs no more than busybox offers.
#
# Standard input is a list of calls to these functions, or, for `unpack`, an archive that ends with
# one. Every path is `.` or begins with `./`. A record is `A B PATH//` and a newline: no path holds `//`.
# shellcheck disable=SC2317,SC2329,SC2015 # The functions are called by name, and `fail` never returns.

fail() { printf '%s\n' "$2" >&2; exit "$1"; }
is_dir() { [ -d "$1" ] && [ ! -L "$1" ]; }
exists() { [ -e "$1" ] || [ -L "$1" ]; }
one_line() { base64 | tr -d '\n'; }

# Whether no part of a path is a symlink.
direct() {
    part=$1
    while [ "$part" != . ]; do
        [ ! -L "$part" ] || return 1
        part=${part%/*}
    done
}

enter() { direct "$1" && [ -d "$1" ] || fail 44 "$1"; cd "$1"; }

# Scanning.

rules() {
    for dir; do
        file=$dir/.gitignore
        [ -f "$file" ] && [ ! -L "$file" ] || continue
        printf 'rules %s %s//\n' "$(head -c 262145 "$file" | one_line)" "$dir"
    done
}

list() {
    for dir; do
        shift
        if is_dir "$dir" && [ -r "$dir" ] && [ -x "$dir" ]
        then set -- "$@" "$dir"
        else printf 'unreadable - %s//\n' "$dir"
        fi
    done
    [ $# = 0 ] || find "$@" -mindepth 1 -maxdepth 1 -exec stat -c '%f %s %n//' {} +
}

# What these cannot read, they leave out.
hash_plain() { sha256sum "$@" | sed 's|$|//|'; }
hash_odd() { for file; do printf '%.64s  %s//\n' "$(sha256sum <"$file")" "$file"; done; }
links() { for link; do printf 'link %s %s//\n' "$(readlink "$link" | one_line)" "$link"; done; }

# Packing. It writes several archives in a row, so that none holds a hard link.

pack() {
    for path; do direct "${path%/*}" && exists "$path" || fail 44 "$path"; done
    find "$@" \( -type d -o -links 1 \( -type f -o -type l \) \) -exec tar --no-recursion -cf - {} +
    find "$@" -links +1 \( -type f -o -type l \) -exec sh -ec 'for path; do tar -cf - "$path"; done' sh {} +
}

pack_files() {
    for path; do
        shift
        if direct "$path" && [ -f "$path" ]; then set -- "$@" "$path"; fi
    done
    [ $# = 0 ] || pack "$@"
}

# Unpacking. The archive holds `files/`, and last the calls that put those in place.

unpack() {
    stage=$PWD/.leasehold-stage-exec-$$
    for old in .leasehold-stage-exec-*; do
        kill -0 "${old##*-}" 2>/dev/null || rm -rf "$old"
    done
    rm -rf "$stage"
    trap 'rm -rf "$stage"' EXIT
    mkdir -p "$stage/files"
    tar -xpmof - -C "$stage"
    [ "$(tail -n 1 "$stage/calls" 2>/dev/null)" = '# end' ] || fail 45 ''
    # shellcheck source=/dev/null
    . "$stage/calls"
}

create() { direct "$1" || fail 1 "$1 lies behind a symlink"; mkdir -p "$1"; cd "$1"; }

# Calls a function that changes the directory $2, even if its owner made that read-only.
changing() {
    if [ -w "$2" ]; then "$@"; else chmod u+w "$2"; "$@"; chmod u-w "$2"; fi
}

delete() { ! { direct "$1" && [ -d "$1" ]; } || changing delete_in "$@"; }
delete_in() {
    shift
    for path; do
        shift
        if is_dir "$path"; then rmdir "$path" 2>/dev/null || true; else set -- "$@" "$path"; fi
    done
    [ $# = 0 ] || rm -f "$@"
}

move() { changing move_into .; }
move_into() {
    for from in "$stage/files/$1"/* "$stage/files/$1"/.[!.]* "$stage/files/$1"/..?*; do
        to=$1/${from##*/}
        exists "$from" && exists "$to" || continue
        if is_dir "$from" && is_dir "$to"; then changing move_into "$to"
        elif is_dir "$to"; then rmdir "$to"
        elif is_dir "$from" || [ -d "$to" ]; then rm -f "$to"
        fi
    done
    INTO=$1 find "$stage/files/$1" -mindepth 1 -maxdepth 1 -exec sh -c 'mv -f "$@" "$INTO/"' sh {} +
    [ "$1" = . ] || rmdir "$stage/files/$1"
}

set_mode() {
    mode=$1
    shift
    for path; do
        shift
        if direct "$path" && [ -d "$path" ]; then set -- "$@" "$path"; fi
    done
    [ $# = 0 ] || chmod "$mode" "$@"
}

state() {
    if [ -L "$1" ]; then printf link-; readlink "$1" | one_line
    elif [ -d "$1" ]; then printf dir
    elif [ -f "$1" ]; then printf %.64s "$(sha256sum <"$1")"
    elif [ -e "$1" ]; then printf special
    else printf none
    fi
}

# change INDEX BEFORE AFTER PATH: prints the index, and leaves the path alone, unless it is as before.
change() {
    from=$stage/files/$4 parent=${4%/*}
    # It has come with its directory.
    [ "$3" = none ] || exists "$from" || return 0
    if [ "$2" = none ] && direct "$parent" && [ ! -e "$parent" ]; then mkdir -p "$parent" || true; fi
    if direct "$parent" && [ -d "$parent" ]; then changing replace "$parent" "$@"
    elif [ "$3" != none ]; then echo "$1"
    fi
}
replace() {
    shift
    found=$(state "$4")
    case $found:$3 in dir:dir | none:none) return 0 ;; esac
    if [ "$found" != "$2" ] || { [ "$found" = dir ] && ! rmdir "$4" 2>/dev/null; }; then
        echo "$1"
        return 0
    fi
    if [ "$3" = none ] || [ "$3" = dir ] || [ -L "$4" ]; then rm -f "$4"; fi
    [ "$3" = none ] || mv -f "$from" "$4"
}

# The exit status goes last in the output, where it also shows that no output was lost.
main() {
    (
        set -e
        umask 022
        # Only GNU tar reads TAR_OPTIONS, and only it would take a backslash for an escape.
        export LC_ALL=C TAR_OPTIONS=--no-unquote CDPATH=
        for tool in base64 cat chmod find head mkdir mv readlink rm rmdir sed sha256sum stat tail tar tr; do
            command -v "$tool" >/dev/null || fail 127 "$tool"
        done
        if [ "$1" = unpack ]; then unpack; else eval "$(cat)"; fi
    )
    printf 'leasehold-status-%03d' $?
}

case $1 in
raw) main "$2" ;;
*) command -v base64 >/dev/null || fail 127 base64; base64 -d | main "$2" | base64 ;;
esac
