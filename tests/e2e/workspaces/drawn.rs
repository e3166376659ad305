//! Draws a checkout and an edit, and commits it twice: in a sandbox, and in a twin of the checkout.

use leasehold_client::workspace::Branch;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::job::Site;

/// So that the same commit has the same id everywhere.
const IDENTITY: &str = "export GIT_AUTHOR_NAME=A GIT_AUTHOR_EMAIL=a@example.com GIT_AUTHOR_DATE='1000000000 +0000'
    export GIT_COMMITTER_NAME=A GIT_COMMITTER_EMAIL=a@example.com GIT_COMMITTER_DATE='1000000000 +0000'";

const ORIGIN: &str = r#"
    git init -q -b trunk module; (cd module; echo 1 >m.txt; git add .; git commit -qm module)
    git init -q -b trunk origin; cd origin; git config uploadpack.allowFilter true
    mkdir -p app/src app/docs other; echo true >app/tool; chmod +x app/tool; ln -s tool app/link
    printf '*.eol text eol=crlf\n*.bin filter=lfs -text\n' >.gitattributes; echo '*.o' >.gitignore
    git -c protocol.file.allow=always submodule -q add ../module app/module
    for n in 1 2 3; do
        for f in app/a.txt app/local.txt 'app/src/b c.txt' app/src/d.eol app/src/e.id app/src/f.rot app/src/g.bin \
            app/docs/h.txt other/i.txt
        do echo "$f \$Id\$ $n" >>"$f"; done
        git add . 2>/dev/null; git commit -qm $n
    done"#;

const LFS: &str = "git config --global filter.lfs.process 'git-lfs filter-process'";

/// One line is drawn from each, and they run in this order.
const SETTINGS: &[&[&str]] = &[
    &["clone", "clone", "clone --filter=blob:none", "clone --filter=tree:0", "clone --depth 1"],
    &["", "", "git config core.autocrlf true", "git config core.autocrlf input"],
    &["", "", "git config core.eol crlf; echo '*.txt text' >>.git/info/attributes"],
    &[
        "",
        "echo '*.id ident' >attributes; mv attributes .git; git config core.attributesFile .git/attributes",
    ],
    &["", "", "git config core.symlinks false"],
    &[
        "",
        "echo '*.rot filter=x' >>.git/info/attributes; for k in clean smudge; do git config filter.x.$k 'tr a-z n-za-m'; done",
    ],
    &["git checkout -q"],
    &["", "git -c protocol.file.allow=always submodule -q update --init"],
    &["", "git config core.fileMode false; chmod 755 app/a.txt; chmod 644 app/tool"],
    &[
        "",
        "git update-index --assume-unchanged app/local.txt; echo private >app/local.txt",
        "git update-index --skip-worktree app/local.txt; echo private >app/local.txt",
        "git sparse-checkout set app/src",
        "git sparse-checkout set --no-cone '/*' '!/app/docs' '!/app/local.txt'",
    ],
    &[
        "",
        "",
        "echo dirty >>app/a.txt",
        "echo staged >>app/a.txt; git add app/a.txt",
        "echo intended >app/intended.txt; git add -N app/intended.txt",
        "rm app/src/e.id",
    ],
];

/// They run in `app`.
const EDITS: &[&str] = &[
    "echo edit >>a.txt",
    "printf 'edit\\r\\n' >>'src/b c.txt'",
    "printf 'edit\\r\\n' >>src/d.eol",
    "echo edit >>src/e.id",
    "echo edit >>src/f.rot",
    "echo edit >>src/g.bin",
    "echo new >src/new.bin",
    "printf 'new\\r\\n' >src/new.txt",
    "echo true >new-tool; chmod +x new-tool",
    "echo junk >src/junk.o",
    "chmod -x tool",
    "rm -f a.txt",
    "test ! -e src/d.eol || mv src/d.eol src/moved.eol",
    "test ! -e local.txt || echo edit >>local.txt",
    "test ! -e module/.git || (cd module; echo edit >>m.txt; git commit -qam edit)",
    "echo dropped >>tool; git checkout -q tool",
];

/// What a person would see. Only the sandbox's build output is missing.
const STATE: &str = "git rev-parse HEAD; git status --porcelain; git fsck --no-dangling 2>&1
    find . -name .git -prune -o -type f ! -name '*.o' -exec sha256sum {} + | sort -k2";

async fn compare(seeds: std::ops::Range<u64>, with_lfs: bool) {
    let site = Site::start().await;
    let (mut moved, mut stayed) = (0, 0);
    for seed in seeds {
        let mut rng = StdRng::seed_from_u64(seed);
        let settings =
            Vec::from_iter(SETTINGS.iter().map(|lines| *lines.choose(&mut rng).unwrap()))
                .join("\n");
        let count = rng.random_range(1..6);
        let edits = Vec::from_iter(EDITS.sample(&mut rng, count).copied()).join("\n");
        let workspace = if rng.random_bool(0.4) { "checkout/app" } else { "checkout" };
        eprintln!("--- seed {seed}, {workspace}:\n{settings}\n{edits}");

        let job = site.job("local", false).await;
        // The twin is made in the same way, since a copy would lose the times that git goes by.
        let lfs = if with_lfs { LFS } else { "" };
        job.on_host(&format!(
            r#"{IDENTITY}; export GIT_CONFIG_GLOBAL=$PWD/config; : >config
            {lfs}
            ({ORIGIN})
            clone() {{
                git clone -qn "$@" "file://$PWD/origin" $name; cd $name; cat ../config >>.git/config
                [ ! -d ../origin/.git/lfs ] || cp -r ../origin/.git/lfs .git
            }}
            for name in checkout twin; do ({settings}); done
            mv origin away"#
        ));
        let work = format!(
            "{IDENTITY}; cd app\n{edits}\necho n >n; git add -A . 2>/dev/null; git commit -qm work"
        );
        let expected = job.on_host(&format!("(cd twin; {work}); cd twin; {STATE}"));
        let before = job.on_host("git -C checkout rev-parse HEAD");

        let pushed = job.afresh_in(workspace).await;
        pushed.push().await;
        pushed.in_sandbox(&work).await;
        let pulled = pushed.pull().await;
        assert!(pulled.is_complete() && pulled.changes.conflicts.is_empty(), "{pulled:?}");
        let state = job.on_host(&format!("cd checkout; {STATE}"));

        // Only the host can run its own filter. Its user then commits, and gets the same.
        if settings.contains("filter=x") && edits.contains("f.rot") {
            assert!(matches!(pulled.commits.unwrap().branch, Branch::Stayed(_)));
            assert!(state.starts_with(&before));
            let commit = format!(
                "{IDENTITY}; cd checkout; git add -A 2>/dev/null; git commit -qm work; {STATE}"
            );
            assert_eq!(job.on_host(&commit), expected);
            stayed += 1;
        } else {
            assert_eq!(state, expected, "{pulled:?}");
            moved += 1;
        }
        site.deployment.release(&job.lease).await;
        site.deployment.release(&pushed.lease).await;
    }
    assert!(moved > stayed && stayed > 0, "{moved} moved and {stayed} stayed");
}

fn seeds(first: u64) -> std::ops::Range<u64> {
    let count = std::env::var("LEASEHOLD_TEST_SEEDS").map_or(24, |count| count.parse().unwrap());
    first..first + count
}

#[tokio::test]
async fn a_commit_in_the_sandbox_is_the_commit_that_would_be_made_at_home() {
    compare(seeds(0), false).await;
}

#[tokio::test]
#[ignore = "needs git-lfs"]
async fn a_commit_is_the_same_with_lfs() {
    compare(seeds(1_000_000), true).await;
}
