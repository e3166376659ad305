#!/bin/sh
# Git in a sandbox runs this in place of the host's filters: filter.sh VERB [PATH] <IN >OUT
# shellcheck disable=SC2317,SC2329 # The verbs are called by name.
set -e
own=${0%/*} verb=$1 path=$2
input=$own/input.$$
trap 'rm -f "$input"' EXIT
cat >"$input"

sha256() { sha256sum | sed 's/ .*//'; }

# A pin pairs the SHA-256 of a file as it was pushed with the blob that the host's git makes of it.
# Any other content passes through.
read_pin() { read -r pushed blob <"$own/pins/$(printf %s "$path" | sha256)"; }

pin_clean() {
    if read_pin && [ "$(sha256 <"$input")" = "$pushed" ]; then
        mv "$input" "$own/pins/$pushed.content"
        git cat-file blob "$blob"
    else
        cat "$input"
    fi
}

pin_smudge() {
    if read_pin && [ "$(git hash-object --stdin <"$input")" = "$blob" ] &&
        [ -f "$own/pins/$pushed.content" ]; then
        cat "$own/pins/$pushed.content"
    else
        cat "$input"
    fi
}

# For a sandbox without git-lfs: its pointers and its store.
lfs_version='version https://git-lfs.github.com/spec/v1'
is_pointer() { [ "$(head -c 42 "$input" | tr -d '\0')" = "$lfs_version" ]; }
lfs_object() { echo "$own/../lfs/objects/$(echo "$1" | sed 's|\(..\)\(..\).*|\1/\2/&|')"; }

lfs_clean() {
    if [ ! -s "$input" ] || is_pointer; then cat "$input"; return; fi
    oid=$(sha256 <"$input")
    printf '%s\noid sha256:%s\nsize %s\n' "$lfs_version" "$oid" "$(stat -c %s "$input")"
    object=$(lfs_object "$oid")
    mkdir -p "${object%/*}"
    mv "$input" "$object"
}

lfs_smudge() {
    if is_pointer && object=$(lfs_object "$(sed -n 's/^oid sha256://p' "$input")") && [ -f "$object" ]; then
        cat "$object"
    else
        cat "$input"
    fi
}

"$verb"
