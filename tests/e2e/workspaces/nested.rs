//! Submodules, other repositories inside a workspace, and those that begin in the sandbox.

use leasehold_client::workspace::{Branch, Notice};

use super::git::{INIT, commit, pulled_branch};
use super::job::{Job, Site, on_every_route};

const AS_AGENT: &str =
    "git config --global user.name Agent; git config --global user.email agent@example.com";

/// `top`, with the submodule `vendor/lib` in an ignored folder, which has the submodule `inner`.
fn submodules() -> String {
    let (first, add) = (commit("first"), "git -c protocol.file.allow=always submodule -q");
    format!(
        "mkdir inner lib top; (cd inner; {INIT}; {first})
        (cd lib; {INIT}; {first}; {}; {add} add ../inner; git commit -qm inner)
        cd top; {INIT}; {add} add ../lib vendor/lib; {add} update --init --recursive
        printf '/vendor/\\n*.log\\n' >.gitignore; git add .gitignore; git commit -qm lib",
        commit("tracked.log")
    )
}

const STATE: &str = "for dir in . vendor/lib vendor/lib/inner; do (cd $dir; git rev-parse HEAD; git status --porcelain; git fsck --no-dangling 2>&1); done";

on_every_route! {
    async fn submodules_go_in_are_committed_to_and_come_back_clean(job: Job) {
        job.on_host(&submodules());
        let job = job.afresh_in("top").await;
        job.on_host("cd vendor/lib; echo key >>$(git rev-parse --git-path info/exclude); echo hunter2 >key");
        job.push().await;
        assert_eq!(job.in_sandbox(STATE).await, job.on_host(STATE));
        assert_eq!(job.in_sandbox("grep -rl hunter2 . || git submodule status --recursive | grep -c '^ '").await, "2\n");

        job.in_sandbox(&format!("cd vendor/lib/inner; git checkout -qb fix; {}
            cd ..; echo 1 >>tracked.log; echo 1 >draft; git commit -qam lib; cd ../..; git commit -qam top", commit("work"))).await;
        assert!(matches!(pulled_branch(&job).await, Branch::FastForwarded(_)));
        assert_eq!(job.on_host(STATE), job.in_sandbox(STATE).await);
        assert_eq!(job.on_host("cat vendor/lib/draft vendor/lib/inner/work"), "1\nwork\n");

        job.on_host("cd vendor/lib; rm draft; git -c user.name=A -c user.email=a@example.com commit -q --allow-empty -m host");
        job.push().await;
        assert_eq!(job.in_sandbox(STATE).await, job.on_host(STATE));
    }
}

#[tokio::test]
async fn a_submodule_follows_the_sandbox_backwards_but_its_parent_waits_if_it_cannot() {
    let job = Site::start().await.job("local", false).await;
    job.on_host(&submodules());
    let job = job.afresh_in("top").await;
    job.on_host(
        "git -C vendor/lib config user.name A; git -C vendor/lib config user.email a@example.com",
    );
    job.push().await;
    job.in_sandbox(&format!("(cd vendor/lib; {}); git commit -qam forwards", commit("work"))).await;
    assert!(matches!(pulled_branch(&job).await, Branch::FastForwarded(_)));
    job.in_sandbox("git -C vendor/lib checkout -q HEAD~; git commit -qam backwards").await;
    assert!(matches!(pulled_branch(&job).await, Branch::FastForwarded(_)));
    assert_eq!(job.on_host(STATE), job.in_sandbox(STATE).await);

    job.on_host(&format!("cd vendor/lib; {}", commit("ours")));
    job.in_sandbox(&format!("(cd vendor/lib; {}); git commit -qam theirs", commit("theirs"))).await;
    assert!(matches!(pulled_branch(&job).await, Branch::Stayed(why) if why.contains("submodule")));
}

#[tokio::test]
async fn a_repository_that_begins_in_the_sandbox_comes_home_without_its_config() {
    let job = Site::start().await.job("local", false).await;
    job.on_host("echo 1 >file");
    job.in_sandbox(&format!("{AS_AGENT}; git init -q template; cd template; {}", commit("theirs")))
        .await;
    let job = job.afresh_from_its_template().await;
    job.push().await;
    job.in_sandbox(&format!(
        r#"git init -q /tmp/upstream; (cd /tmp/upstream; {}; {}); git clone -q --depth 1 file:///tmp/upstream clone
        (cd clone; git checkout -q --detach; {}; git config core.editor planted)
        git init -q -b main; git add file clone 2>/dev/null; git commit -qm top"#,
        commit("a"), commit("b"), commit("c")
    )).await;
    assert!(job.pull().await.is_complete());
    let state = "for dir in . clone; do (cd $dir; git log --format=%H; git status -sb -uno; git fsck 2>&1); done";
    assert_eq!(job.on_host(state), job.in_sandbox(state).await);
    job.on_host("test ! -e template; ! grep -r planted clone/.git");

    job.in_sandbox(&commit("more")).await;
    assert!(matches!(pulled_branch(&job).await, Branch::FastForwarded(_)));
}

#[tokio::test]
async fn no_repository_is_made_over_files_that_another_tracks() {
    let job = Site::start().await.job("local", false).await;
    job.on_host(&format!("{INIT}; mkdir src; {}", commit("src/a")));
    job.push().await;
    job.in_sandbox(&format!("cd src; {INIT}; {}", commit("b"))).await;
    job.cli(&["pull"]).await.fails_with(&["in src", "another one tracks"]);
    job.on_host("test -e src/b; test ! -e src/.git");
}

#[tokio::test]
async fn commits_that_no_branch_names_come_home_too() {
    let job = Site::start().await.job("local", false).await;
    job.on_host(&format!("{INIT}; {}", commit("f")));
    job.push().await;
    job.in_sandbox(
        "for n in one two three; do echo stash-$n >f; git stash -q; done; git notes add -m note
        git worktree add -q --detach side; (cd side; echo in-worktree >f; git commit -qam side; echo later >f)
        git checkout -q --detach; for n in early detached; do echo $n >f; git commit -qam $n; done; git checkout -q -
        echo amended >f; git commit -qam draft; echo reset >f; git commit -qa --amend -m final; git reset -q --hard HEAD~
        (cd side; git commit -qam later; git checkout -q HEAD~)
        git worktree add -q -b gone gone; (cd gone; echo on-a-branch >f; git commit -qam gone; git reset -q --hard HEAD~); git worktree remove gone
        echo only-staged >f; git add f; echo f >f",
    )
    .await;
    assert!(job.pull().await.is_complete());
    let contents = "for id in $(git for-each-ref --format='%(objectname)' refs/leasehold); do git grep -h . $id; done | sort";
    assert_eq!(
        job.on_host(contents),
        "amended\ndetached\nin-worktree\nlater\nnote\non-a-branch\nonly-staged\nreset\nstash-one\nstash-three\nstash-two\n"
    );
}

#[tokio::test]
async fn a_commit_that_the_host_pushed_and_then_dropped_does_not_come_back() {
    let job = Site::start().await.job("local", false).await;
    job.on_host(&format!("{INIT}; {}; {}", commit("f"), commit("dropped")));
    job.push().await;
    job.in_sandbox("git checkout -q --detach; git checkout -q -").await;
    job.on_host("git reset -q --hard HEAD~");
    job.push().await;
    assert!(job.pull().await.is_complete());
    assert_eq!(job.on_host("git for-each-ref refs/leasehold"), "");
}

#[tokio::test]
async fn a_submodule_that_either_side_removes_goes_from_the_other_and_takes_no_work_with_it() {
    let site = Site::start().await;
    let pushed = async || {
        let job = site.job("local", false).await;
        job.on_host(&submodules());
        let job = job.afresh_in("top").await;
        job.push().await;
        job
    };
    let state =
        "git status --porcelain --ignored; git submodule status | cut -c-41; git rev-parse HEAD";
    for removal in
        ["git rm -q vendor/lib", "git mv vendor/lib moved", "git submodule -q deinit -f vendor/lib"]
    {
        let remove = format!("{removal}; git commit -q --allow-empty -m gone");
        let job = pushed().await;
        job.in_sandbox(&remove).await;
        assert!(job.pull().await.is_complete(), "{removal}");
        assert_eq!(
            job.on_host("git status --porcelain; find vendor -name .git 2>/dev/null || true"),
            "",
            "{removal}"
        );

        let job = pushed().await;
        // What is ignored at home is left alone in the sandbox.
        job.on_host(&format!("{remove}; rmdir vendor 2>/dev/null || true"));
        job.push().await;
        assert_eq!(
            job.in_sandbox("git status --porcelain; find vendor -name .git 2>/dev/null || true")
                .await,
            "",
            "{removal}"
        );
        let before = job.on_host(state);
        assert!(job.pull().await.is_complete(), "{removal}");
        assert_eq!(job.on_host(state), before, "{removal}");
    }

    let job = pushed().await;
    job.in_sandbox(&format!(
        "(cd vendor/lib; {}); git commit -qam bump; git rm -qf vendor/lib; git commit -qm gone",
        commit("work")
    ))
    .await;
    job.cli(&["pull"]).await.fails_with(&["no longer checked out"]);
}

#[tokio::test]
async fn work_in_the_middle_of_things_is_neither_reset_by_a_push_nor_missed_by_a_pull() {
    let job = Site::start().await.job("local", false).await;
    job.on_host(&format!("{INIT}; {}; {}; echo dirty >>a", commit("a"), commit("b")));
    job.push().await;
    job.in_sandbox("git rebase -q --autostash --exec false HEAD~ 2>/dev/null || true").await;
    assert!(job.pull().await.is_complete());
    assert_ne!(job.on_host("git log --all -m --oneline -S dirty"), "");

    job.on_host(&commit("c"));
    assert_eq!(job.push().await.notices, [Notice::SandboxAhead]);
    job.in_sandbox("git rebase --abort >/dev/null 2>&1; echo staged >b; git add b; echo later >b")
        .await;
    assert_eq!(job.push().await.notices, [Notice::SandboxAhead]);
    job.pull().await;
    assert_eq!(job.push().await.notices, []);
    assert_eq!(job.in_sandbox("git rev-parse HEAD").await, job.on_host("git rev-parse HEAD"));
    assert_ne!(job.on_host("git log --all --oneline -S staged"), "");

    job.in_sandbox(&format!("rm -rf .git; {INIT}; {}", commit("anew"))).await;
    assert!(matches!(pulled_branch(&job).await, Branch::Stayed(_)));
}

#[tokio::test]
async fn a_few_trees_that_stand_for_millions_of_paths_move_no_branch() {
    let job = Site::start().await.job("local", false).await;
    job.on_host(&format!("{INIT}; {}", commit("a")));
    job.push().await;
    job.in_sandbox(r#"entry="100644 blob $(git rev-parse HEAD:a)"
        for width in 100 100 200; do entry="040000 tree $(seq $width | sed "s/^/$entry\t/" | git mktree)"; done
        git checkout -q --detach; git update-ref refs/heads/trunk $(git commit-tree -p HEAD -m wide ${entry##* })
        printf '#!/bin/sh\n[ "$1" = diff ] || exec %s "$@"\n' $(command -v git) >/tmp/git
        install -D /tmp/git ~/.local/bin/git"#).await;
    assert!(
        matches!(pulled_branch(&job).await, Branch::Stayed(why) if why.contains("cannot be checked"))
    );
}
