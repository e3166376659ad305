#!/bin/sh
# The sandbox's half of moving commits: sandbox.sh VERB TOP ARGUMENT...
# It starts in the work directory, and TOP is the repository from there. It changes no working file.
# What a verb prints is put in base64, since not every provider's exec carries all bytes.
# shellcheck disable=SC2317,SC2329 # The verbs are called by name.

use_repository() {
    export GIT_DIR=.git GIT_WORK_TREE=.
    dir=$(git rev-parse --git-common-dir)
    own=$dir/leasehold
}

# inspect OPTION...: what the repository holds. The options are for `git ls-files`.
inspect() {
    command -v git >/dev/null || { echo no-git; return; }
    if [ ! -f .git/HEAD ] && ! git rev-parse --resolve-git-dir .git >/dev/null 2>&1; then
        echo no-repository
        return
    fi
    use_repository
    real=$(cd "$dir" && pwd -P)
    echo "git-dir ${real#"$work_dir"/}"
    [ "$(git rev-parse --absolute-git-dir)" = "$real" ] || echo "linked true"
    ! git config extensions.partialClone >/dev/null || echo "partial true"
    [ ! -f "$dir/shallow" ] || sed 's/^/shallow /' "$dir/shallow"
    git symbolic-ref --quiet HEAD | sed 's/^/branch /'
    git rev-parse --quiet --verify HEAD | sed 's/^/ref HEAD /'
    git for-each-ref --format='ref %(refname) %(objectname)'
    # The rest of the commits that hold work, and that no ref names.
    git rev-list --walk-reflogs --skip=1 refs/stash 2>/dev/null | sed 's|.*|ref refs/stashes/& &|'
    git worktree list --porcelain | sed -n '3,$s|^HEAD \(.*[^0].*\)|ref refs/worktrees/\1 \1|p'
    left_behind | sed 's|.*|ref refs/left/& &|'
    staged_only | sed 's|^|ref refs/index |'
    for file in rebase-merge/autostash rebase-apply/autostash MERGE_AUTOSTASH; do
        sed 's|.*|ref refs/stashes/& &|' "$(git rev-parse --git-path "$file")" 2>/dev/null || true
    done
    for file in rebase-merge rebase-apply MERGE_HEAD CHERRY_PICK_HEAD REVERT_HEAD; do
        [ ! -e "$(git rev-parse --git-path "$file")" ] || echo "busy true"
    done
    [ ! -d "$dir/modules" ] || find "$dir/modules" -name HEAD ! -path '*/logs/*' ! -path '*/refs/*' | removed_submodule
    printf '\0'
    git ls-files -z --cached --stage "$@"
    printf '\0'
    [ "$top" = . ] || git ls-files -z --others --exclude-standard "$@"
}

# The unpublished tips of the submodules that are no longer checked out. The input is their HEAD files.
removed_submodule() {
    while IFS= read -r file; do
        export GIT_DIR="${file%/HEAD}"
        tree=$(git config --file "$GIT_DIR/config" core.worktree) || tree=nowhere
        [ -d "$GIT_DIR/objects" ] && [ ! -e "$GIT_DIR/$tree/.git" ] || continue
        for tip in $(git rev-list --no-walk --branches --glob='refs/stas[h]' HEAD 2>/dev/null); do
            git rev-list -1 "$tip" --not --remotes --tags | sed 's/^/removed_submodule /'
        done
    done
}

# The tips of the commits that only a reflog names, as after a reset, an amend, or a checkout that
# leaves a detached HEAD. What a push brought is the host's already, and stashes are listed apart.
left_behind() {
    {
        git log --walk-reflogs --no-show-signature --format='^%H' --grep-reflog='^leasehold push' --all || true
        git rev-list --walk-reflogs refs/stash | sed 's/^/^/'
    } 2>/dev/null | git rev-list --reflog --stdin --not --all | xargs -r git merge-base --independent
}

# A commit of the index, if that has a version which is neither committed nor in a working file.
staged_only() {
    ! git diff-index --cached --quiet HEAD -- 2>/dev/null || return 0
    git status --porcelain --no-renames -uno | grep -q '^[AMT][DMT]' || return 0
    tree=$(git write-tree 2>/dev/null) || return 0
    who='Leasehold sandbox <sandbox@leasehold.invalid> 0 +0000'
    {
        echo "tree $tree"
        git rev-parse --quiet --verify HEAD | sed 's/^/parent /'
        printf 'author %s\ncommitter %s\n\nWhat was staged\n' "$who" "$who"
    } | git hash-object -t commit -w --stdin
}

# install FORMAT HEAD BRANCH MOVE NAME EMAIL: installs the uploaded setup files and pack, and prints the status.
install() {
    format=$1 head=$2 branch=$3 move=$4 name=$5 email=$6
    [ -f .git ] || [ -f .git/HEAD ] || GIT_DEFAULT_HASH=$format git init --quiet --template=
    # The root of a volume belongs to another user, which git finds suspect.
    git rev-parse 2>/dev/null || git config --global --add safe.directory "$(pwd -P)" || true
    use_repository
    git config user.name >/dev/null || git config user.name "$name"
    git config user.email >/dev/null || git config user.email "$email"
    configure
    add_history
    if [ "$move" = true ]; then
        [ -z "$head" ] || git update-ref -m 'leasehold push' --no-deref "${branch:-HEAD}" "$head"
        [ -z "$branch" ] || git symbolic-ref HEAD "$branch"
        git read-tree "${head:---empty}"
    elif [ -f "$own/marked" ]; then
        mark marked --no-skip-worktree
        mark marked --no-assume-unchanged
    fi
    cat "$own/absent" "$own/skipped" "$own/assumed" >"$own/marked"
    mark absent --skip-worktree
    # An entry that records another size counts as changed, and no filter is asked.
    git update-index -z --index-info <"$own/entries"
    # Before the other marks, so that the host learns what they hide.
    git status --porcelain=v2 -z --no-renames --untracked-files=all --ignore-submodules=dirty
    mark skipped --skip-worktree
    mark assumed --assume-unchanged
}

configure() {
    while IFS='	' read -r key value; do git config "$key" "$value"; done <"$own/config"
    # shellcheck disable=SC2016 # Git's shell expands it.
    filter='sh "$(git rev-parse --git-common-dir)/leasehold/filter.sh"'
    git config filter.leasehold.clean "$filter pin_clean %f"
    git config filter.leasehold.smudge "$filter pin_smudge %f"
    if [ -f "$own/lfs" ] && git-lfs version >/dev/null 2>&1; then
        git config filter.lfs.process 'git-lfs filter-process'
        git config lfs.skipDownloadErrors true
    elif [ -f "$own/lfs" ]; then
        git config filter.lfs.clean "$filter lfs_clean"
        git config filter.lfs.smudge "$filter lfs_smudge"
    fi
    git config core.attributesFile "$own/outer-attributes"
    mkdir -p "$dir/info"
    mv "$own/exclude" "$own/attributes" "$dir/info"
    [ -s "$own/absent" ] || [ -s "$own/marked" ] || return 0
    # As a sparse checkout, it also leaves them out of any other commit that it checks out.
    { echo '/*'; sed 's/^/!/' "$own/absent"; } >"$dir/info/sparse-checkout"
    git config core.sparseCheckout "$([ -s "$own/absent" ] && echo true || echo false)"
    git config core.sparseCheckoutCone false
    git config sparse.expectFilesOutsideOfPatterns true
}

add_history() {
    if [ -s "$own/shallow" ]; then
        [ ! -f "$dir/shallow" ] || cat "$dir/shallow" >>"$own/shallow"
        sort -u "$own/shallow" >"$dir/shallow"
    fi
    if [ -f "$own/pack" ]; then
        promisor=$(git config extensions.partialClone) || true
        git index-pack --stdin ${promisor:+--promisor} <"$own/pack" >/dev/null
        rm "$own/pack"
    fi
    # Some withheld blobs are replaced by the empty one.
    ! grep -q '^update refs/replace/' "$own/refs" || git hash-object -w --stdin </dev/null >/dev/null
    git update-ref --stdin <"$own/refs"
}

# mark LIST FLAG: sets a flag on the index's entries that match a list of patterns.
mark() {
    [ -s "$own/$1" ] || return 0
    git ls-files -z --cached --ignored --exclude-from="$own/$1" | git update-index -z "$2" --stdin
}

# pack BASE: packs the revisions in the input. BASE is a commit that may have been dropped here.
pack() {
    use_repository
    mkdir -p "$own"
    { cat; git rev-list -1 --missing=allow-any "$1" 2>/dev/null | sed 's/^/^/'; } |
        git pack-objects --quiet --revs --stdout --delta-base-offset --missing=allow-any >"$own/out"
}

# remove_repository EMPTIED: removes the repository, and if EMPTIED is true its directory, unless that has files.
remove_repository() {
    rm -rf .git
    [ "$1" = false ] || rmdir "$PWD" 2>/dev/null || true
}

# lfs_objects: the names of the files in the LFS store.
lfs_objects() {
    use_repository
    [ ! -d "$dir/lfs/objects" ] || find "$dir/lfs/objects" -type f | sed 's|.*/||'
}

# pushed_history: the last commit that was pushed, some before it, and their roots.
pushed_history() {
    use_repository
    git rev-list --max-count=1000 refs/leasehold/host --
    git rev-list --max-parents=0 refs/leasehold/host --
}

# differing COMMIT: the tracked paths that are not as that commit has them.
differing() {
    use_repository
    git diff --name-only -z --no-renames --ignore-submodules=dirty "$1" --
}

verb=$1 top=$2 work_dir=$(pwd -P)
shift 2
exec 3>&1
status=$({ { (set -e; cd "./$top"; "$verb" "$@"); echo $? >&4; } | base64 >&3; } 4>&1)
exit "$status"
