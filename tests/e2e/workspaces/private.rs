//! What stays at home: siblings, excluded and ignored files, whatever the sandbox sends back.

use leasehold_client::workspace::{Branch, ConflictKind};

use super::git::{INIT, commit, pulled_branch};
use super::job::{Job, Site, on_every_route};
use crate::harness::Outcome;

/// Counts the places in a sandbox that have the secret, in files and in git's objects.
async fn leaks(job: &Job) -> usize {
    let everything =
        "find . -type f -exec cat {} +; [ ! -e .git ] || git cat-file --batch-all-objects --batch";
    job.in_sandbox(&format!("({everything}) | grep -a hunter2 | tr -cd '\\n' || true")).await.len()
}

fn monorepo() -> String {
    format!(
        "{INIT}; mkdir app app2 payroll; echo 1 >app/f; echo same >app/copy; echo same >payroll/copy
        for f in payroll/pay.csv payroll/old app2/x app/key top; do echo $f hunter2 >$f; done
        printf '# hunter2\\n*.o\\n/target\\n/payroll/hunter2\\n' >.gitignore; printf '# hunter2\\n*.txt eol=crlf\\n' >.gitattributes
        git add .; git commit -qm first; git tag -am tag v1
        git rm -q payroll/old; echo more hunter2 >>payroll/pay.csv; echo 2 >>app/f; git commit -qam second"
    )
}

on_every_route! {
    async fn a_subdirectory_brings_nothing_of_its_siblings_or_of_what_is_excluded(job: Job) {
        job.on_host(&monorepo());
        let app = job.afresh_in("app").await;
        app.cli(&["push", "--exclude", "key"]).await.ok();
        assert_eq!(leaks(&app).await, 0);
        app.in_sandbox("cd app; git log -p f copy; git blame f; git checkout -q v1; git checkout -q trunk; git gc -q; git fsck
            mkdir ../target; echo 1 >../target/out; echo 1 >x.o; printf 'a\\r\\n' >a.txt; git mv copy moved; git add -A; git commit -qm third").await;
        let pulled = app.pull().await;
        assert!(pulled.is_complete(), "{pulled:?}");
        assert_eq!(job.on_host("git show --format= --name-only --no-renames; git status --short; git fsck"), "app/a.txt\napp/copy\napp/moved\n");

        job.on_host(&format!("echo later hunter2 >>payroll/pay.csv; git add payroll; git mv payroll/copy app/back; {}", commit("app/g")));
        app.push().await;
        assert_eq!(app.in_sandbox("git status --short; git show HEAD:app/back").await, "same\n");
        assert_eq!(leaks(&app).await, 0);

        app.cli(&["push", "--exclude", "!key"]).await.ok();
        assert_eq!(app.in_sandbox("git show v1:app/key; echo 1 >>app/key; git status --short").await, "app/key hunter2\n M app/key\n");
    }
}

#[tokio::test]
async fn a_commit_cannot_name_a_withheld_blob_to_have_it_sent() {
    let job = Site::start().await.job("local", false).await;
    job.on_host(&monorepo());
    let app = job.afresh_in("app").await;
    app.cli(&["push", "--exclude", "key"]).await.ok();
    app.in_sandbox(
        "git update-index --add --cacheinfo 100644,$(git rev-parse HEAD:payroll/pay.csv),app/mine
        git update-ref HEAD $(git commit-tree -p HEAD -m steal $(git write-tree --missing-ok))",
    )
    .await;
    for _ in 0..2 {
        assert!(app.pull().await.commits.is_err());
    }
    assert_eq!(job.on_host("git log --all --format=%s"), "second\nfirst\n");
}

#[tokio::test]
async fn what_git_ignores_stays_however_it_is_told() {
    let site = Site::start().await;
    let global = "mkdir -p home/.config/git; echo .env >home/.config/git/ignore";
    for setup in [
        format!("{global}; git init -q project"),
        format!("{global}; mkdir project"),
        format!("{global}; git init -q project/inner; cd project/inner; echo hunter2 >.env"),
        "git init -q .; echo .env >.gitignore; mkdir project".into(),
        r"git init -q .; printf '*\n.env\n' >.gitignore; mkdir project".into(),
        "git init -q project; echo '.[[:lower:]]nv' >project/.gitignore".into(),
        "git init -q project; git -C project config core.ignoreCase true; echo .ENV >project/.gitignore".into(),
        r"git init -q project; printf '\357\273\277.env\r\n' >project/.git/info/exclude".into(),
        format!("{INIT}; mkdir project; {}; echo /project/ >.gitignore", commit("project/f")),
    ] {
        let job = site.job("local", false).await;
        job.on_host(&format!("({setup}); echo hunter2 >project/.env; echo 1 >project/f"));
        let mut push = site.deployment.command("push");
        push.arg(&job.lease.id).arg(job.dir.join("project"));
        push.env("HOME", job.dir.join("home")).env("XDG_CONFIG_HOME", "");
        Outcome::of(push, b"").await.ok();
        assert_eq!(job.in_sandbox("find . -name f | wc -l").await.trim(), "1", "{setup}");
        assert_eq!(leaks(&job).await, 0, "{setup}");
    }
}

#[tokio::test]
async fn nothing_that_comes_back_makes_an_ignored_file_move() {
    let site = Site::start().await;
    let attempts = [
        ": >.gitignore",
        "rm .gitignore",
        "rm .gitignore; ln -s f .gitignore",
        "rm .gitignore; mkdir .gitignore",
        "echo '!.env' >sub/.gitignore",
        "echo '!node_modules' >>.gitignore",
        "rm -r own",
        "cp .gitignore .GITIGNORE; rm .gitignore",
        "mv .gitignore sub; echo .env >own/.gitignore",
    ];
    let commits = [
        ": >.gitignore; git commit -qam x",
        "echo theirs >.env; git add -f .env; git commit -qm x",
        "echo theirs >keys/a; git add -f keys/a; git commit -qm x; rm -r keys",
        "git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),keys; git commit -qm x",
        ": >rules",
        "printf '[core]\\nexcludesFile = f\\n' >settings",
    ];
    let repository = format!(
        "{INIT}; echo '*.pem' >rules; git config core.excludesFile rules; git config include.path ../settings
        echo hunter2 >a.pem; git add .; git commit -qm first"
    );
    let without_git = attempts.iter().map(|attempt| (attempt, ""));
    for (attempt, setup) in
        without_git.chain(attempts.iter().chain(&commits).map(|it| (it, &*repository)))
    {
        eprintln!("--- {attempt}");
        let job = site.job("local", false).await;
        job.on_host(&format!(
            "mkdir sub own keys node_modules; printf '.env\\n/keys/\\nnode_modules/\\n' >.gitignore; echo token >own/.gitignore; echo 1 >f
            for f in .env sub/.env own/token keys/a node_modules/m; do echo hunter2 >$f; done
            {setup}"
        ));
        job.push().await;
        job.in_sandbox(&format!("mkdir -p keys; {attempt}")).await;
        let pulled = job.pull().await;
        assert!(pulled.is_complete() && !pulled.changes.conflicts.is_empty(), "{pulled:?}");
        assert!(!matches!(pulled.commits.unwrap().branch, Branch::FastForwarded(_)));
        assert!(job.pull().await.changes.conflicts.is_empty());
        for job in [&job.afresh_in("").await, &job] {
            job.push().await;
            assert_eq!(leaks(job).await, 0);
        }
    }
}

#[tokio::test]
async fn an_ignore_file_that_exposes_nothing_arrives_and_the_user_can_still_decide_otherwise() {
    let job = Site::start().await.job("local", false).await;
    job.on_host(&format!("{INIT}; printf '.env\\nunused\\nout/\\n' >.gitignore; echo hunter2 >.env; git add .; git commit -qm first"));
    job.push().await;
    job.in_sandbox("printf '*.env\\n*.log\\nout/\\n' >.gitignore; mkdir out; echo 1 >out/f; git add -f out .gitignore; git commit -qm x").await;
    assert!(matches!(pulled_branch(&job).await, Branch::FastForwarded(_)));

    job.in_sandbox("echo '*.log' >.gitignore").await;
    assert!(job.cli(&["pull", "--dry-run"]).await.stdout.contains("conflict .gitignore"));
    assert_eq!(job.pull().await.changes.conflicts[0].kind, ConflictKind::WouldExpose);
    job.on_host("mv .gitignore.sandbox-* .gitignore");
    job.push().await;
    assert_eq!(leaks(&job).await, 1);
}

#[tokio::test]
async fn a_commit_can_neither_add_what_is_excluded_nor_part_a_directory_from_its_rules() {
    let site = Site::start().await;
    for (work, moves) in [
        ("echo 1 >db; echo 1 >n; git add -A; git add -f n", true),
        ("echo 1 >db; git add -f db", false),
        ("git rm -q --cached f", false),
    ] {
        let job = site.job("local", false).await;
        job.on_host(&format!(
            "{INIT}; mkdir app; {}; echo app/key >.gitignore; echo hunter2 >app/key",
            commit("app/f")
        ));
        let app = job.afresh_in("app").await;
        app.cli(&["push", "--exclude", "db"]).await.ok();
        app.in_sandbox(&format!("cd app; {work}; git commit -qm x")).await;
        assert_eq!(matches!(pulled_branch(&app).await, Branch::FastForwarded(_)), moves, "{work}");
        assert_eq!(job.on_host("git status --short app"), "");
    }
}

#[tokio::test]
async fn an_exclude_holds_even_if_its_push_fails() {
    let site = Site::start().await;
    for is_first in [true, false] {
        let job = site.job("local", false).await;
        if !is_first {
            job.push().await;
        }
        job.on_host("for f in a b c; do echo hunter2 >$f; done; head -c 3000000 /dev/urandom >large; truncate -s 21G huge");
        job.cli(&["push", "--exclude", "a"]).await.fails_with(&["20 GiB"]);
        job.on_host("rm huge");
        job.cli(&["push", "--exclude", "b", "--asset", "x=missing"]).await.fails_with(&["missing"]);
        job.cli(&["push", "--exclude", "[z-a]"]).await.fails_with(&["[z-a]"]);
        let mut options = job.options.clone();
        options.excludes = vec!["c".into()];
        job.wire.cut_after(1_000_000);
        job.client.push(&job.lease.id, job.workspace(), &options).await.unwrap_err();
        job.push().await;
        assert_eq!(job.in_sandbox("ls").await, "large\n");
    }
}
