//! Repositories in and out.

use leasehold_client::workspace::{Branch, Notice};

use super::job::{Job, on_every_route};

pub(crate) const INIT: &str =
    "git init -q -b trunk; git config user.name Host; git config user.email host@example.com";
const LOG: &str = "git log --format='%H %s'";

pub(crate) fn commit(file: &str) -> String {
    format!("echo {file} >>{file}; git add {file}; git commit -qm {file}")
}

pub(super) async fn pulled_branch(job: &Job) -> Branch {
    job.pull().await.commits.unwrap().branch
}

on_every_route! {
    async fn a_repository_is_clean_on_both_sides_and_leaves_its_secrets_at_home(job: Job) {
        job.on_host(&format!("{INIT}; head -c 99999 /dev/urandom >binary; echo true >tool; chmod +x tool; ln -s tool link
            git add .; git commit -qm first; git tag -am one v1
            git remote add origin https://user:hunter2@example.com/r; echo hunter2 >.git/hooks/pre-push
            echo private >>.git/info/exclude; echo hunter2 >private"));
        job.push().await;
        assert_eq!(job.in_sandbox("git status --short --branch; git describe; git fsck 2>&1 >/dev/null").await, "## trunk\nv1\n");
        assert_eq!(job.in_sandbox("grep -rl hunter2 . || true").await, "");

        job.in_sandbox("head -c 999 /dev/urandom >binary; chmod -x tool; ln -sf binary link; git commit -qam second; echo draft >draft").await;
        assert!(matches!(pulled_branch(&job).await, Branch::FastForwarded(_)));
        assert_eq!(job.on_host(LOG), job.in_sandbox(LOG).await);
        assert_eq!(job.on_host("git status --short; git log -1 --format=%an"), "?? draft\nHost\n");

        job.on_host(&format!("rm draft; {}", commit("third")));
        job.push().await;
        assert_eq!(job.in_sandbox(&format!("git status --short; {LOG}")).await, job.on_host(LOG));
    }

    async fn a_tracked_file_moves_whatever_ignores_its_folder(job: Job) {
        let tracked = "build/a vendor/a node_modules/m/a";
        job.on_host(&format!("{INIT}; printf 'build/\\nvendor\\n' >.gitignore; mkdir -p build vendor node_modules/m
            for f in {tracked} build/junk; do echo host >$f; done; git add -f .gitignore {tracked}; git commit -qm first"));
        job.push().await;
        job.in_sandbox(&format!("test ! -e build/junk; for f in {tracked} build/new vendor/junk; do echo sandbox >>$f; done
            git add -f build/new")).await;
        job.pull().await;
        assert_eq!(job.on_host("grep -rl sandbox * | LC_ALL=C sort"), "build/a\nbuild/new\nnode_modules/m/a\nvendor/a\n");
    }

    async fn no_commit_is_lost_when_both_sides_commit_or_the_sandbox_amends(job: Job) {
        job.on_host(&format!("{INIT}; {}", commit("first")));
        job.push().await;
        let head = "git rev-parse HEAD";
        let amended = job.in_sandbox(&format!("git commit -q --amend -m amended; echo 1 >loose; {head}")).await;
        let before = job.on_host(head);
        assert!(matches!(pulled_branch(&job).await, Branch::Stayed(_)));
        assert_eq!(job.on_host(head), before);

        let ours = job.on_host(&format!("{}; {head}", commit("ours")));
        let theirs = job.in_sandbox(&format!("git reset -q {}; {}; {head}", before.trim(), commit("theirs"))).await;
        assert_eq!(job.push().await.notices, [Notice::SandboxAhead]);
        assert_eq!(job.in_sandbox("git rev-parse HEAD refs/leasehold/host").await, format!("{theirs}{ours}"));
        assert!(matches!(pulled_branch(&job).await, Branch::Stayed(_)));

        let kept = job.on_host("git for-each-ref --format='%(objectname)' refs/leasehold refs/heads");
        assert_eq!(kept, [ours, theirs, amended].concat());
        assert_eq!(job.on_host("cat loose theirs"), "1\ntheirs\n");
    }

    async fn a_sandbox_cannot_make_git_on_the_host_run_anything(job: Job) {
        job.on_host(&format!("{INIT}; git config core.hooksPath hooks; {}", commit("first")));
        job.push().await;
        job.in_sandbox(&format!(r#"{}; mkdir hooks
            for hook in reference-transaction post-index-change; do printf '#!/bin/sh\ntouch ran\n' >hooks/$hook; done
            chmod +x hooks/*; git config alias.planted '!touch ran'"#, commit("second"))).await;
        assert!(matches!(pulled_branch(&job).await, Branch::FastForwarded(_)));
        job.on_host("test -x hooks/post-index-change; test ! -e ran; ! grep planted .git/config");

        job.in_sandbox(r#"blob=$(echo x | git hash-object -w --stdin); echo 1 >loose
            tree=$(printf '100644 blob %s\t.git\n' $blob | git mktree)
            git update-ref HEAD $(git commit-tree -p HEAD -m bad $tree)"#).await;
        let pulled = job.pull().await;
        assert!(!pulled.is_complete() && pulled.commits.is_err());
        assert_eq!(job.on_host("git log -1 --format=%s; cat loose"), "second\n1\n");
    }

    async fn every_shape_of_checkout_gets_its_commit_back(job: Job) {
        let origin = format!("mkdir origin; cd origin; {INIT}; {}; {}", commit("a"), commit("b"));
        for (name, setup, status) in [
            ("unborn", format!("mkdir unborn; cd unborn; {INIT}"), "## trunk\n"),
            ("linked", format!("{origin}; git worktree add -q -b side ../linked"), "## side\n"),
            ("detached", "cd origin; git worktree add -q --detach ../detached HEAD~".into(), "## HEAD (no branch)\n"),
            ("shallow", r#"git clone -q --depth 1 "file://$PWD/origin" shallow; git -C shallow remote remove origin"#.into(), "## trunk\n"),
        ] {
            job.on_host(&setup);
            let job = job.afresh_in(name).await;
            job.push().await;
            job.in_sandbox(&commit("work")).await;
            assert!(matches!(pulled_branch(&job).await, Branch::FastForwarded(_)), "{name}");
            let state = format!("git status --short --branch; {LOG}");
            assert_eq!(job.on_host(&state), job.in_sandbox(&state).await, "{name}");
            assert!(job.on_host(&state).starts_with(status), "{name}");
        }
    }

    async fn a_subdirectory_commits_in_its_place_and_spares_its_siblings(job: Job) {
        job.on_host(&format!("{INIT}; mkdir app; echo /app/out >.gitignore; echo 1 >sibling; echo 1 >app/f; echo 1 >app/key
            git add .; git commit -qm first; echo 1 >app/out; echo staged >sibling; git add sibling"));
        let app = job.afresh_in("app").await;
        let pushed = app.cli(&["push", "--exclude", "key"]).await;
        assert!(pushed.stdout.trim_end().ends_with("/app"), "{pushed:?}");
        assert_eq!(app.in_sandbox("ls . app; git status --short").await, ".:\napp\n\napp:\nf\n");

        app.in_sandbox("cd app; echo 2 >f; echo 2 >out; git add -A; git commit -qm second").await;
        assert!(matches!(pulled_branch(&app).await, Branch::FastForwarded(_)));
        assert_eq!(job.on_host("git show --format=%s --name-only; git status --short; cat app/f app/out"), "second\n\napp/f\nM  sibling\n2\n1\n");

        app.in_sandbox(&commit("elsewhere")).await;
        assert!(matches!(pulled_branch(&app).await, Branch::Stayed(_)));
        job.on_host("test ! -e elsewhere");
    }

    async fn other_branches_come_back_under_refs_leasehold(job: Job) {
        job.on_host(&format!("{INIT}; {}", commit("first")));
        job.push().await;
        job.in_sandbox(&format!("git checkout -qb fix; {}", commit("one"))).await;
        assert_eq!(pulled_branch(&job).await, Branch::Unchanged);
        job.in_sandbox(&format!("git branch -m fix/two; {}; git tag v2", commit("two"))).await;
        let refs = job.pull().await.commits.unwrap().refs;
        assert!(matches!(&refs[..], [a, b] if a.ends_with("/heads/fix/two") && b.ends_with("/tags/v2")), "{refs:?}");
        assert_eq!(job.on_host(&format!("git log --format=%s {}", refs[0])), "two\none\nfirst\n");
    }
}
