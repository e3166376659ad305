//! Native sync. Each call is checked against what a shell in the sandbox sees or has made.

use bytes::Bytes;
use leasehold_proto::provider::v1::sync_in_request::Part;
use leasehold_proto::provider::v1::{self as pb, ErrorReason, FileKind};

use crate::archive::{Member, Tree, file, parts, sha256, tree};
use crate::assert::{Checked, Expect, ensure, ensure_eq};
use crate::sandbox::Sandbox;
use crate::worker::Worker;

super::table::requirements! {
    "sync-in.unpacks" [SyncIn, Exec] InSandbox(unpacks):
        "Members arrive with their modes but for setuid, and belong to the sandbox's user.";
    "sync-in.replaces" [SyncIn, Exec] InSandbox(replaces):
        "A member replaces whatever has its name, but for a directory that is not empty.";
    "sync-in.deletions" [SyncIn, Exec] InSandbox(deletions):
        "Deletions come first, in order, and pass over what is missing or not empty.";
    "sync-in.cut" [SyncIn, Exec] InSandbox(cut):
        "Unless the SHA-256 arrives and matches, no file changes; a rerun completes.";
    "sync-in.confined" [SyncIn, Exec] InSandbox(confined):
        "No path or symlink leads a write or a deletion outside the directory.";
    "sync-out.packs" [SyncOut, Exec] InSandbox(packs):
        "Paths are packed with all below them; pipes are left out, and hard links become files.";
    "sync-out.confined" [SyncOut, Exec] InSandbox(out_confined):
        "A path that is missing or behind a symlink is FILE_NOT_FOUND.";
    "sync.round-trip" [SyncIn, SyncOut] OnWorker(round_trip):
        "Any names and bytes go into the work directory itself, and come back the same.";
    "scan.entries" [Scan, Exec] InSandbox(entries):
        "Scan lists each entry with its kind, mode and hash, as it is now.";
    "scan.rules" [Scan, Exec] InSandbox(rules):
        "Excludes win over includes, includes over ignore files, and those over the defaults.";
}

/// Prints a line for each thing below the directory: its path, its kind, and its content or target.
const LIST_TREE: &str = r#"find . ! -name . | LC_ALL=C sort | while read -r path; do
    if [ -L "$path" ]; then echo "${path#./} -> $(readlink "$path")"
    elif [ -d "$path" ]; then echo "${path#./}/"
    else echo "${path#./} = $(cat "$path")"; fi
done"#;

fn link(target: &'static str) -> Member {
    Member::Symlink(target.into())
}

async fn ensure_holds(sandbox: &Sandbox, when: &str, expected: &[&str]) -> Checked {
    let listing = sandbox.sh(LIST_TREE).await?;
    ensure_eq(&format!("the directory {when}"), listing.lines().collect::<Vec<_>>(), expected)
}

async fn unpacks(sandbox: &Sandbox) -> Checked {
    let members = tree([
        ("./", Member::Dir(0o755)),
        ("a/b/file", Member::File(0o640, "deep".into())),
        ("empty/", Member::Dir(0o750)),
        ("link", link("a/b/file")),
        ("tool", Member::File(0o4755, "run".into())),
    ]);
    sandbox.sync_in("new", parts(&members, &[])).await.succeeds("SyncIn")?;
    let expected = [
        "new/",
        "new/a/",
        "new/a/b/",
        "new/a/b/file = deep",
        "new/empty/",
        "new/link -> a/b/file",
        "new/tool = run",
    ];
    ensure_holds(sandbox, "afterwards", &expected).await?;
    // A directory may inherit setgid from its parent.
    let modes = "cd new; ls -ld a/b/file tool | cut -c1-10; ls -ld empty | cut -c1-10 | tr s x";
    ensure_eq("the modes", sandbox.sh(modes).await?, "-rw-r-----\n-rwxr-xr-x\ndrwxr-x---\n")?;
    ensure_eq("others' files", sandbox.sh("find new ! -user $(id -u)").await?, "")
}

async fn replaces(sandbox: &Sandbox) -> Checked {
    let before = "mkdir was-dir kept; echo old | tee file was-file kept/other; ln -s kept was-link";
    sandbox.sh(before).await?;
    let members = tree([
        ("file", file("new")),
        ("kept/added", file("new")),
        ("was-dir", file("new")),
        ("was-file/inner", file("new")),
        ("was-link", file("new")),
    ]);
    sandbox.sync_in("", parts(&members, &[])).await.succeeds("SyncIn")?;
    let expected = [
        "file = new",
        "kept/",
        "kept/added = new",
        "kept/other = old",
        "was-dir = new",
        "was-file/",
        "was-file/inner = new",
        "was-link = new",
    ];
    ensure_holds(sandbox, "afterwards", &expected).await?;
    let answer = sandbox.sync_in("", parts(&tree([("kept", file("new"))]), &[])).await;
    answer.fails_with("SyncIn of a file over a full directory", ErrorReason::FileError)?;
    ensure_holds(sandbox, "after that", &expected).await
}

async fn deletions(sandbox: &Sandbox) -> Checked {
    sandbox.sh("mkdir emptied full; echo old | tee emptied/file full/file again '*'").await?;
    let deletions = ["emptied/file", "emptied", "full", "missing/file", "again", "*"];
    let transfer = parts(&tree([("again", file("new"))]), &deletions);
    sandbox.sync_in("", transfer).await.succeeds("SyncIn")?;
    ensure_holds(sandbox, "afterwards", &["again = new", "full/", "full/file = old"]).await
}

async fn cut(sandbox: &Sandbox) -> Checked {
    sandbox.sh("echo old | tee a doomed").await?;
    let big = Member::File(0o644, vec![b'x'; 300_000].into());
    let whole = parts(&tree([("a", file("new")), ("big", big)]), &["doomed"]);
    let unsealed = &whole[..whole.len() - 1];
    let damaged = [unsealed, &[Part::Sha256(sha256(b"another archive"))]].concat();
    let faults = [
        ("cut halfway", &whole[..2]),
        ("with no SHA-256", unsealed),
        ("with a wrong one", &damaged),
    ];
    for (fault, transfer) in faults {
        let answer = sandbox.sync_in("", transfer.to_vec()).await;
        answer.fails_with(&format!("SyncIn {fault}"), ErrorReason::DigestMismatch)?;
        ensure_holds(sandbox, &format!("after SyncIn {fault}"), &["a = old", "doomed = old"])
            .await?;
    }
    sandbox.sync_in("", whole).await.succeeds("the rerun")?;
    ensure_eq("its files", sandbox.sh("ls -A; cat a; echo").await?, "a\nbig\nnew\n")
}

async fn confined(sandbox: &Sandbox) -> Checked {
    sandbox.sh("mkdir in out; echo old > out/file; ln -s ../out in/planted").await?;
    let absolute = format!("{}/{}/out/file", sandbox.created.work_dir, sandbox.directory);
    let hostile = [
        ("`..`", parts(&tree([("../out/file", file("new"))]), &[])),
        ("an absolute path", parts(&[(absolute.into(), file("new"))].into(), &[])),
        ("a link's path", parts(&tree([("l", link("../out")), ("l/file", file("new"))]), &[])),
        ("a deletion with `..`", parts(&Tree::new(), &["../out/file"])),
    ];
    for (what, transfer) in hostile {
        let answer = sandbox.sync_in("in", transfer).await;
        answer.fails_with(&format!("SyncIn of {what}"), ErrorReason::InvalidRequest)?;
    }
    // These may succeed or fail, as long as they do not follow the link.
    _ = sandbox.sync_in("in/planted", parts(&tree([("file", file("new"))]), &[])).await;
    _ = sandbox.sync_in("in", parts(&Tree::new(), &["planted/file"])).await;
    _ = sandbox.sync_in("in", parts(&tree([("planted/file", file("new"))]), &[])).await;
    ensure_eq("what is outside", sandbox.sh("ls out; cat out/file 2>&1 || :").await?, "file\nold\n")
}

async fn packs(sandbox: &Sandbox) -> Checked {
    let script = "umask 022; mkdir -p d/empty; printf one > d/file; ln d/file d/twin; mkfifo d/pipe
        ln -s /etc d/link; printf two > tool; chmod 750 tool; printf three > other";
    sandbox.sh(script).await?;
    let mut expected = tree([
        ("d", Member::Dir(0o755)),
        ("d/empty", Member::Dir(0o755)),
        ("d/file", file("one")),
        ("d/link", link("/etc")),
        ("d/twin", file("one")),
        ("tool", Member::File(0o750, "two".into())),
    ]);
    ensure_eq("two paths' archive", &sandbox.fetch("", &["d", "tool"]).await?, &expected)?;
    expected.insert("other".into(), file("three"));
    ensure_eq("the empty path's archive", sandbox.fetch("", &[""]).await?, expected)?;
    let below = sandbox.fetch("d", &["file"]).await?;
    ensure_eq("the archive from a subdirectory", below, tree([("file", file("one"))]))
}

async fn out_confined(sandbox: &Sandbox) -> Checked {
    sandbox.sh("mkdir real; echo x > real/file; ln -s real link").await?;
    for (below, path) in [("", "missing"), ("missing", ""), ("", "link/file"), ("link", "file")] {
        let answer = sandbox.sync_out(below, &[path]).await;
        answer
            .fails_with(&format!("SyncOut of {path:?} in {below:?}"), ErrorReason::FileNotFound)?;
    }
    let answer = sandbox.sync_out("real", &["../link"]).await;
    answer.fails_with("SyncOut of a path with `..`", ErrorReason::InvalidRequest)
}

async fn round_trip(worker: &Worker) -> Checked {
    let sandbox = Sandbox::new(worker).await?;
    let binary = (0..=255).cycle().take((3 << 20) + 1).collect();
    let mut members = tree([("binary", Member::File(0o755, binary)), ("link", link("no where"))]);
    let long = "long".repeat(50);
    let names: [&[u8]; 8] = [
        b"-rf",
        b"a b",
        b"it's",
        b"new\nline",
        b"back\\nslash",
        b"\xff\xfe",
        b"._x",
        long.as_bytes(),
    ];
    members.extend(names.map(|name| (Bytes::copy_from_slice(name), file("content"))));
    members.extend(tree([("read-only", Member::Dir(0o555)), ("read-only/file", file(""))]));
    // As `tar -c .` has it, which trips up tar at the root of a volume that is not the user's.
    let mut sent = members.clone();
    sent.insert("./".into(), Member::Dir(0o755));
    sandbox.sync_in("", parts(&sent, &[])).await.succeeds("SyncIn")?;

    // The work directory need not have been empty.
    let back = sandbox.fetch("", &[""]).await?;
    members.iter().try_for_each(|(path, member)| {
        let found = back.get(path);
        ensure(found == Some(member), format_args!("{path:?} to come back the same"), found)
    })
}

async fn entries(sandbox: &Sandbox) -> Checked {
    sandbox.sh("mkdir -m 750 d; mkfifo pipe; ln -s d link; : > d/file; chmod 640 d/file").await?;
    let entry = |path: &'static str, kind: FileKind| pb::FileEntry {
        path: path.into(),
        kind: kind.into(),
        ..Default::default()
    };
    // The second content has the size of the first, and perhaps its time too.
    for content in ["one", "two"] {
        sandbox.sh(&format!("printf {content} > d/file")).await?;
        let sha256 = sha256(content.as_bytes());
        let expected = [
            pb::FileEntry { mode: 0o750, ..entry("d", FileKind::Directory) },
            pb::FileEntry { mode: 0o640, size: 3, sha256, ..entry("d/file", FileKind::File) },
            pb::FileEntry { target: "d".into(), ..entry("link", FileKind::Symlink) },
            entry("pipe", FileKind::Special),
        ];
        let found = sandbox.scan("", pb::ExcludeRules::default()).await.succeeds("Scan")?;
        ensure_eq("the number of entries", found.len(), expected.len())?;
        found.iter().zip(&expected).try_for_each(|(found, it)| ensure_eq("an entry", found, it))?;
    }
    let answer = sandbox.scan("link", pb::ExcludeRules::default()).await;
    answer.fails_with("Scan behind a symlink", ErrorReason::FileNotFound)
}

async fn rules(sandbox: &Sandbox) -> Checked {
    let script = r"mkdir .git cache; touch .git/HEAD cache/x a.log tracked.log secret wanted.tmp b.tmp
        printf '*.log\n!wanted.tmp\n' > .gitignore";
    sandbox.sh(script).await?;
    let rules = pb::ExcludeRules {
        excludes: vec!["secret".into()],
        includes: vec!["tracked.log".into(), "secret".into()],
        use_ignore_files: true,
        default_excludes: vec!["cache/".into(), "*.tmp".into()],
    };
    let found = sandbox.scan("", rules).await.succeeds("Scan")?;
    let paths = |is_excluded| -> Vec<_> {
        let chosen = found.iter().filter(|it| (it.kind() == FileKind::Excluded) == is_excluded);
        chosen.map(|it| String::from_utf8_lossy(&it.path)).collect()
    };
    ensure_eq("what is kept", paths(false), [".gitignore", "tracked.log", "wanted.tmp"])?;
    ensure_eq("what is excluded", paths(true), [".git", "a.log", "b.tmp", "cache", "secret"])
}
