//! Checkouts whose files are not what their commits hold, though git calls them clean.

use leasehold_client::workspace::Branch;

use super::git::{INIT, pulled_branch};
use super::job::{Job, Site, on_every_route};

/// Each makes a clean checkout in `checkout`, from inside the repository `origin`.
const CHECKOUTS: &[(&str, &str)] = &[
    ("sparse", "clone; git sparse-checkout set src"),
    ("sparse index", "clone; git sparse-checkout set --sparse-index src"),
    ("autocrlf", "clone -c core.autocrlf=true"),
    (
        "eol by a private attribute",
        "clone -n; echo '*.txt text eol=crlf' >.git/info/attributes; git checkout -q",
    ),
    (
        "ident",
        "clone -n; echo '*.txt ident' >../attributes; git config core.attributesFile ../attributes; git checkout -q",
    ),
    (
        "encoding",
        "clone -n; echo '*.txt working-tree-encoding=UTF-16LE' >.git/info/attributes; git checkout -q",
    ),
    ("no modes", "clone -c core.fileMode=false; chmod 755 top.txt; chmod 644 tool"),
    ("no symlinks", "clone -c core.symlinks=false"),
    (
        "skip-worktree",
        "clone; git update-index --skip-worktree top.txt tool; echo private >top.txt; rm tool",
    ),
    (
        "assume-unchanged",
        "clone; git update-index --assume-unchanged top.txt tool link; echo private >top.txt; chmod -x tool; rm link",
    ),
    (
        "a filter",
        "clone -n -c filter.x.clean='tr a-z n-za-m' -c filter.x.smudge='tr a-z n-za-m'; echo '*.txt filter=x' >.git/info/attributes; git checkout -q",
    ),
    (
        "a setting changed since",
        "clone -c core.autocrlf=true; touch -d 2001-01-01 tool *.txt */*.txt; git update-index --refresh; git config core.autocrlf false",
    ),
    (
        "a name in another case",
        "clone -c core.ignoreCase=true; git update-index --assume-unchanged top.txt; mv top.txt TOP.txt",
    ),
    ("no old blobs", "clone --filter=blob:none; mv ../origin ../away"),
    ("no old trees", "clone --filter=tree:0; mv ../origin ../away"),
    (
        "sparse, and no other blobs",
        "clone --filter=blob:none --sparse; git sparse-checkout set src; mv ../origin ../away",
    ),
];

async fn checkout(site: &std::sync::Arc<Site>, setup: &str) -> Job {
    let job = site.job("local", false).await;
    job.on_host(&format!(
        r#"mkdir origin; cd origin; {INIT}; git config uploadpack.allowFilter true; mkdir src docs
        echo true >tool; chmod +x tool; ln -s tool link
        for n in 1 2; do
            for f in top.txt src/a.txt 'docs/b [1].txt'; do echo "$f \$Id\$ $n" >>"$f"; done
            git add .; git commit -qm $n
        done
        clone() {{ git clone -q "$@" "file://$PWD" ../checkout; cd ../checkout; }}
        {setup}
        test -z "$(git status --porcelain)""#
    ));
    job.afresh_in("checkout").await
}

const FILES: &str = "find . -name .git -prune -o -name .leasehold -prune -o -type f -exec sha256sum {} + | sort -k2";

#[tokio::test]
async fn what_is_clean_at_home_is_clean_inside_and_a_commit_holds_only_the_work() {
    let site = Site::start().await;
    for (name, setup) in CHECKOUTS {
        eprintln!("--- {name}");
        let job = checkout(&site, setup).await;
        let (objects, files) = (job.on_host("git count-objects -v"), job.on_host(FILES));
        job.push().await;
        assert_eq!(job.on_host("git count-objects -v"), objects, "a push fetches nothing");
        // It must not hang on the files' times, and must outlast what agents do.
        let work = "find . -name .git -prune -o -type f -exec touch {} +; git status --porcelain
            echo more >>src/a.txt; git checkout -q src/a.txt; git reset -q --hard; git fsck 2>&1";
        assert_eq!(job.in_sandbox(work).await, "");
        assert_eq!(job.in_sandbox(FILES).await, files);

        job.in_sandbox("echo n >n; git add -A; git commit -qm x").await;
        assert!(matches!(pulled_branch(&job).await, Branch::FastForwarded(_)));
        let state =
            "git show --format=%s --name-status --no-renames; git status --porcelain; git fsck";
        assert_eq!(job.on_host(state), "x\n\nA\tn\n");
        assert_eq!(job.on_host(&format!("rm n; {FILES}")), files);
    }
}

#[tokio::test]
async fn the_branch_stays_if_the_sandboxs_git_has_forgotten_how_the_checkout_differs() {
    let site = Site::start().await;
    let forget = "rm -f .git/index .git/info/attributes .git/info/sparse-checkout
        for key in autocrlf attributesFile sparseCheckout fileMode symlinks; do git config --unset core.$key || true; done
        git reset -q; echo n >n; git add -A; git commit -qm x; test $(git show --format= --name-only | wc -l) -gt 1";
    for (name, setup) in CHECKOUTS.iter().filter(|(name, _)| !name.contains("no o")) {
        eprintln!("--- {name}");
        let job = checkout(&site, setup).await;
        let before = job.on_host("git rev-parse HEAD");
        job.push().await;
        let theirs = job.in_sandbox(&format!("{forget}; git rev-parse HEAD")).await;
        let pulled = job.pull().await;
        assert!(pulled.is_complete());
        let received = pulled.commits.unwrap();
        assert!(
            matches!(&received.branch, Branch::Stayed(why) if why.contains("the commits change `")),
            "{received:?}"
        );
        let state = format!("git rev-parse HEAD {}; git status --porcelain", received.refs[0]);
        assert_eq!(job.on_host(&state), format!("{before}{theirs}?? n\n"));
    }
}

#[tokio::test]
async fn an_edit_after_the_commit_hides_nothing_from_the_check() {
    let site = Site::start().await;
    for (forget, moves) in [
        ("git config core.autocrlf false; touch top.txt", false),
        ("printf 'edit\\r\\n' >>top.txt", true),
    ] {
        let job = checkout(&site, "clone -c core.autocrlf=true").await;
        job.push().await;
        job.in_sandbox(&format!(
            "{forget}; git add --renormalize top.txt; git commit -qm x; echo more >>top.txt"
        ))
        .await;
        assert_eq!(matches!(pulled_branch(&job).await, Branch::FastForwarded(_)), moves);
    }
}

#[tokio::test]
async fn a_conversion_that_the_work_asks_for_is_work() {
    let setup = r"clone -c core.fileMode=false -c user.name=A -c user.email=a@example.com; printf 'a\r\n' >dos; git add dos; git commit -qm dos";
    let job = checkout(&Site::start().await, setup).await;
    job.push().await;
    job.in_sandbox("echo '* text=auto' >.gitattributes; git add --renormalize .; git add -A; git add --chmod=+x top.txt; git commit -qm x").await;
    assert!(matches!(pulled_branch(&job).await, Branch::FastForwarded(_)));
}

#[tokio::test]
async fn a_checkout_of_a_replaced_commit_is_clean_too() {
    let replace = "clone; echo other >top.txt; git add top.txt
        git replace HEAD $(git -c user.name=A -c user.email=a@example.com commit-tree -m other $(git write-tree))";
    let job = checkout(&Site::start().await, replace).await;
    job.push().await;
    assert_eq!(job.in_sandbox("git status --porcelain; cat top.txt").await, "other\n");
}

#[tokio::test]
async fn a_later_push_follows_the_checkout_as_it_changes() {
    let job = checkout(&Site::start().await, "clone; git sparse-checkout set src").await;
    job.push().await;
    job.in_sandbox("echo draft >>src/a.txt").await;
    job.on_host("git sparse-checkout set docs src; git update-index --assume-unchanged top.txt; echo private >top.txt");
    job.push().await;
    let status = "git status --porcelain";
    assert_eq!(
        job.in_sandbox(&format!("echo edit >>'docs/b [1].txt'; {status}")).await,
        " M \"docs/b [1].txt\"\n M src/a.txt\n"
    );

    job.on_host("git update-index --no-assume-unchanged top.txt; echo public >top.txt");
    job.push().await;
    job.pull().await;
    assert_eq!(job.in_sandbox(status).await, job.on_host(status));
}

#[tokio::test]
async fn what_a_template_brought_is_not_committed_with_the_work() {
    let job = checkout(&Site::start().await, "clone").await;
    job.in_sandbox("mkdir -p tools/bin node_modules; echo 1 >tools/bin/cc; echo 1 >node_modules/m")
        .await;
    let job = job.afresh_from_its_template().await;
    job.push().await;
    job.in_sandbox("echo n >n; git add -A; git commit -qm x").await;
    assert!(matches!(pulled_branch(&job).await, Branch::FastForwarded(_)));
    assert_eq!(job.on_host("git show --format= --name-only; git status --porcelain"), "n\n");
}

on_every_route! {
    async fn a_filter_runs_only_on_the_host_and_what_it_has_not_seen_moves_no_branch(job: Job) {
        job.on_host(&format!("{INIT}; echo 'tr a-z n-za-m' >cipher; echo 'secret* filter=x' >.gitattributes
            git config filter.x.clean 'sh \"$(git rev-parse --show-toplevel)/cipher\";true'; git config filter.x.smudge 'sh cipher'
            echo plain >secret; git add .; git commit -qm first"));
        job.push().await;
        assert_eq!(job.in_sandbox("git status --porcelain; ! grep cipher .git/config; echo more >>secret; git stash -q; cat secret").await, "plain\n");

        job.in_sandbox("git stash pop -q; git commit -qam second").await;
        assert!(matches!(pulled_branch(&job).await, Branch::Stayed(_)));
        assert_eq!(job.on_host("git status --porcelain; cat secret"), " M secret\nplain\nmore\n");

        job.in_sandbox("echo 'touch ran' >cipher").await;
        job.cli(&["pull"]).await.fails_with(&["cipher", "git on the host runs it"]);
        job.on_host("touch secret");
        job.push().await;
        job.on_host("test ! -e ran");
    }
}
