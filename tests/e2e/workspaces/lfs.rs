//! Files in Git LFS, in sandboxes with and without git-lfs.

use leasehold_client::workspace::Branch;

use super::git::{INIT, pulled_branch};
use super::job::{Job, Site};

/// Puts a git-lfs that fails first on the path, and hides the machine's setting that names it.
const WITHOUT_GIT_LFS: &str = r#"
    git=$(command -v git); mkdir -p ~/.local/bin; cd ~/.local/bin; rm -f git git-lfs
    printf '#!/bin/sh\nexit 127\n' >git-lfs
    printf '#!/bin/sh\nGIT_CONFIG_NOSYSTEM=1 exec %s "$@"\n' "$git" >git; chmod +x git git-lfs"#;

async fn pushed(site: &std::sync::Arc<Site>, route: &'static str, has_git_lfs: bool) -> Job {
    let job = site.job(route, route == "base64").await;
    job.on_host(&format!(
        "{INIT}; git lfs install --local; git lfs track '*.bin'
        for f in kept edited; do head -c 300000 /dev/urandom >$f.bin; done; git add .; git commit -qm first"
    ));
    if !has_git_lfs {
        job.in_sandbox(WITHOUT_GIT_LFS).await;
    }
    job.push().await;
    job
}

#[tokio::test]
#[ignore = "needs git-lfs and busybox"]
async fn content_goes_in_and_pointers_and_their_objects_come_back_with_lfs() {
    let site = Site::start().await;
    for (route, has_git_lfs) in [("local", true), ("local", false), ("base64", false)] {
        let job = pushed(&site, route, has_git_lfs).await;
        let sums = "git status --porcelain; sha256sum *.bin";
        assert_eq!(
            job.in_sandbox(&format!("rm kept.bin; git checkout -q kept.bin; {sums}")).await,
            job.on_host(sums)
        );

        let work = "echo 1 >>edited.bin; git commit -qam second
            echo 2 >>edited.bin; head -c 9999 /dev/urandom >new.bin; : >empty.bin; git add -A; git commit -qm third";
        let theirs = job.in_sandbox(&format!("{work}; {sums}")).await;
        assert!(matches!(pulled_branch(&job).await, Branch::FastForwarded(_)));
        let again =
            "git lfs fsck >&2; git lfs fsck HEAD~ >&2; git fsck; rm *.bin; git checkout -q .";
        assert_eq!(job.on_host(&format!("{again}; {sums}")), theirs);
        assert_eq!(
            job.on_host("git diff --name-only HEAD~2; git lfs ls-files -n | grep -v empty"),
            "edited.bin\nempty.bin\nnew.bin\nedited.bin\nkept.bin\nnew.bin\n"
        );
    }
}

#[tokio::test]
#[ignore = "needs git-lfs"]
async fn raw_content_moves_no_branch_and_a_damaged_object_is_refused_with_lfs() {
    let job = pushed(&Site::start().await, "local", true).await;
    job.in_sandbox("echo raw >edited.bin; git update-index --cacheinfo 100644,$(git hash-object -w --no-filters edited.bin),edited.bin; git commit -qm raw").await;
    assert!(matches!(pulled_branch(&job).await, Branch::Stayed(why) if why.contains("`lfs`")));

    job.in_sandbox("echo new >new.bin; git add new.bin; git commit -qm new
        object=$(find .git/lfs/objects -name $(sha256sum <new.bin | cut -c-64)); chmod +w $object; echo bad >$object").await;
    assert!(job.pull().await.commits.unwrap_err().to_string().contains("damaged"));
    job.on_host("! grep -rqx bad .git/lfs/objects");
}

#[tokio::test]
#[ignore = "needs git-lfs"]
async fn a_version_that_the_sandbox_has_only_a_pointer_to_comes_home_whole_with_lfs() {
    let job = pushed(&Site::start().await, "local", true).await;
    let before =
        job.on_host("sha256sum edited.bin; echo more >>edited.bin; git commit -qam second");
    let job = job.afresh_in("").await;
    job.push().await;
    job.in_sandbox("git revert --no-edit HEAD; grep -q ^oid edited.bin").await;
    assert!(matches!(pulled_branch(&job).await, Branch::FastForwarded(_)));
    assert_eq!(job.on_host("sha256sum edited.bin; git status --porcelain"), before);
}
