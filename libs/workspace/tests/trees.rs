//! Pushes and pulls between two real directories, with nothing in between.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use leasehold_workspace::{
    Action, Applied, Baseline, Dir, Error, HashCache, Node, Packer, Past, RelPath, Rules, Skip,
    Stage, Step, Tree, apply, scan,
};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

struct Pair {
    host: TempDir,
    sandbox: TempDir,
    baseline: Baseline,
}

impl Pair {
    fn new() -> Self {
        let (host, sandbox) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        Self { host, sandbox, baseline: Baseline::default() }
    }

    fn push(&mut self) {
        let mut steps =
            self.baseline.plan_push(&tree(self.host.path()), &tree(self.sandbox.path()));
        steps.retain(|step| !matches!(step.action, Action::Conflict(_) | Action::SetMode(_)));
        let mut stage = Stage::new(&open(self.sandbox.path())).unwrap();
        let puts = steps.iter().filter_map(|step| match &step.action {
            Action::Put(node) => Some((&step.path, node)),
            _ => None,
        });
        transfer(self.host.path(), puts, &mut stage);
        let deletions = steps.iter().filter(|step| step.action == Action::Delete);
        stage.commit(&deletions.map(|step| step.path.clone()).collect::<Vec<_>>()).unwrap();
        steps.into_iter().for_each(|step| self.baseline.record(&step.path, step.source));
    }

    /// A pull during which `meanwhile` happens, and that stops after `most` steps without a trace
    /// in the baseline.
    fn pull_with(&mut self, most: Option<usize>, meanwhile: impl FnOnce(&Path)) -> Vec<Applied> {
        let mut steps =
            self.baseline.plan_pull(&tree(self.host.path()), &tree(self.sandbox.path()));
        let host = open(self.host.path());
        let mut stage = Stage::new(&host).unwrap();
        let files = || steps.iter().filter_map(|step: &Step| Some((&step.path, step.download()?)));
        stage.expect(files());
        transfer(self.sandbox.path(), files(), &mut stage);
        meanwhile(self.host.path());
        let mut lost = Baseline::default();
        steps.truncate(most.unwrap_or(usize::MAX));
        let baseline = if most.is_some() { &mut lost } else { &mut self.baseline };
        let mut applied = Vec::new();
        apply(&host, steps, stage, baseline, |it| applied.push(it)).unwrap();
        applied
    }

    fn pull(&mut self) -> Vec<Applied> {
        self.pull_with(None, |_| {})
    }
}

fn open(path: &Path) -> Dir {
    Dir::open(path).unwrap()
}

fn path(text: &str) -> RelPath {
    RelPath::parse(text.as_bytes()).unwrap()
}

fn tree(root: &Path) -> Tree {
    scan(&open(root), &Rules::default(), &mut HashCache::default()).unwrap()
}

fn pack<'a>(
    root: &Path,
    nodes: impl Iterator<Item = (&'a RelPath, &'a Node)>,
) -> (Vec<u8>, [u8; 32]) {
    let mut archive = Vec::new();
    let mut sink = |chunk| {
        archive.extend(chunk);
        Ok(())
    };
    let mut packer = Packer::new(&open(root), &mut sink);
    for (path, node) in nodes {
        packer.add_node(path, node, &HashCache::default()).unwrap();
    }
    let digest = packer.finish().unwrap();
    (archive, digest)
}

fn transfer<'a>(from: &Path, nodes: impl Iterator<Item = (&'a RelPath, &'a Node)>, to: &mut Stage) {
    let (archive, digest) = pack(from, nodes);
    to.write(&archive).unwrap();
    to.verify(&digest).unwrap();
}

fn write(root: &Path, name: &str, content: &str) {
    fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
    fs::write(root.join(name), content).unwrap();
}

/// The content of each file and the target of each link, read without the code under test.
fn versions(dir: &Path) -> BTreeMap<PathBuf, String> {
    let mut found = BTreeMap::new();
    for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
        let (path, kind) = (entry.path(), entry.file_type().unwrap());
        if kind.is_dir() {
            found.extend(versions(&path));
        } else if kind.is_symlink() {
            found.insert(path.clone(), fs::read_link(path).unwrap().display().to_string());
        } else {
            found.insert(path.clone(), fs::read_to_string(path).unwrap());
        }
    }
    found
}

/// Makes one random edit, and keeps `wanted` at the versions that nobody has chosen to overwrite.
fn edit(root: &Path, rng: &mut StdRng, wanted: &mut BTreeSet<String>) {
    let before = versions(root);
    let remove = |path: &Path| _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
    let mut path = root.to_owned();
    for _ in 0..rng.random_range(0..3) {
        path.push(["a", "b", "a.b"].choose(rng).unwrap());
        if !path.is_dir() {
            remove(&path);
            fs::create_dir(&path).unwrap();
        }
    }
    path.push(["a", "b", "a.b"].choose(rng).unwrap());
    let version = format!("v{}", rng.random::<u64>());
    match rng.random_range(0..8) {
        0 | 1 => remove(&path),
        2 => {
            let mode = *[0o700, 0o755, 0o775].choose(rng).unwrap();
            _ = fs::set_permissions(&path, fs::Permissions::from_mode(mode));
        }
        3 => {
            remove(&path);
            symlink(&version, &path).unwrap();
        }
        4 => {
            remove(&path);
            fs::create_dir(&path).unwrap();
        }
        _ => {
            if !path.is_file() {
                remove(&path);
            }
            fs::write(&path, &version).unwrap();
        }
    }
    let after: BTreeSet<_> = versions(root).into_values().collect();
    before.values().filter(|old| !after.contains(*old)).for_each(|old| _ = wanted.remove(old));
    wanted.extend(after.get(&version).cloned());
}

#[test]
fn no_version_that_either_side_wrote_is_ever_lost() {
    let mut conflicts = 0;
    for seed in 0..150 {
        let (mut rng, mut pair) = (StdRng::seed_from_u64(seed), Pair::new());
        let mut wanted = BTreeSet::new();
        for _ in 0..6 {
            for side in [pair.host.path(), pair.sandbox.path()] {
                (0..rng.random_range(0..5)).for_each(|_| edit(side, &mut rng, &mut wanted));
            }
            match rng.random_range(0..5) {
                0 | 1 => pair.push(),
                2 => {
                    conflicts +=
                        pair.pull().iter().filter(|it| matches!(it.outcome, Ok(Some(_)))).count()
                }
                3 => _ = pair.pull_with(Some(rng.random_range(0..4)), |_| {}),
                _ => {
                    _ = pair.pull_with(None, |host| edit_beside_stage(host, &mut rng, &mut wanted))
                }
            }
        }
        pair.pull();
        let on_host: BTreeSet<_> = versions(pair.host.path()).into_values().collect();
        let lost: Vec<_> = wanted.difference(&on_host).collect();
        assert!(lost.is_empty(), "seed {seed} lost {lost:?}");

        assert!(pair.pull().is_empty(), "seed {seed}: a second pull found work");
        pair.push();
        let contents = |root| -> Vec<_> { versions(root).into_values().collect() };
        assert_eq!(contents(pair.host.path()), contents(pair.sandbox.path()), "seed {seed}");
    }
    assert!(conflicts > 20, "only {conflicts} conflicts were exercised");
}

/// As [`edit`], while a stage holds copies that are not yet the host's.
fn edit_beside_stage(host: &Path, rng: &mut StdRng, wanted: &mut BTreeSet<String>) {
    let mut names = fs::read_dir(host).unwrap().map(|entry| entry.unwrap().path());
    let stage = names.find(|path| path.to_string_lossy().contains(".leasehold-stage-")).unwrap();
    let aside = TempDir::new().unwrap();
    fs::rename(&stage, aside.path().join("stage")).unwrap();
    edit(host, rng, wanted);
    fs::rename(aside.path().join("stage"), &stage).unwrap();
}

#[test]
fn what_the_sandbox_held_before_the_first_push_comes_back_only_if_it_changes() {
    let mut pair = Pair::new();
    for name in ["shared", "tools/idle", "tools/edited"] {
        write(pair.sandbox.path(), name, "template");
    }
    write(pair.host.path(), "shared", "host");
    let sandbox = tree(pair.sandbox.path());
    let past = Past { pristine: sandbox.keys().cloned().collect(), ..Past::default() };
    pair.baseline.begin_push(&tree(pair.host.path()), &sandbox, past);
    pair.push();
    assert_eq!(
        Vec::from_iter(versions(pair.sandbox.path()).into_values()),
        ["host", "template", "template"]
    );
    assert!(pair.pull().is_empty());

    write(pair.sandbox.path(), "tools/edited", "agent");
    assert!(pair.pull().iter().all(|applied| matches!(applied.outcome, Ok(None))));
    assert_eq!(Vec::from_iter(versions(pair.host.path()).into_values()), ["host", "agent"]);
}

#[test]
fn a_sandbox_that_lost_writes_cannot_roll_the_host_back() {
    let mut pair = Pair::new();
    write(pair.host.path(), "file", "pushed");
    pair.push();
    fs::remove_file(pair.sandbox.path().join("file")).unwrap();
    assert!(pair.baseline.note_recovery(Some(1)));
    assert!(pair.pull().is_empty());
}

#[test]
fn rules_rank_excludes_then_includes_then_ignore_files_then_defaults() {
    let root = TempDir::new().unwrap();
    write(root.path(), ".gitignore", "\u{feff}*.log\r\n/out/\n!cache/\n{x}\n");
    write(root.path(), "sub/.gitignore", "!kept.log\n/local\n");
    let kept = ["sub/kept.log", "sub/deep/local", "out/tracked", "cache/a", "x", "asked.log"];
    let dropped = ["a.log", "sub/local", "out/other", "deps/a", "key", "{x}", "sub/.git/HEAD"];
    kept.iter().chain(&dropped).for_each(|name| write(root.path(), name, ""));
    let rules = Rules {
        excludes: vec!["key".into(), "!asked.log".into()],
        includes: vec![path("out/tracked"), path("key")],
        use_ignore_files: true,
        default_excludes: vec!["deps/".into(), "cache/".into()],
        ..Rules::default()
    };
    let tree = scan(&open(root.path()), &rules, &mut HashCache::default()).unwrap();
    let is_file = |name| matches!(tree.get(&path(name)), Some(Node::File { .. }));
    assert_eq!(kept.map(is_file), [true; 6]);
    assert_eq!(dropped.map(is_file), [false; 7]);
    assert_eq!(tree[&path("deps")], Node::Skipped(Skip::Excluded));
}

#[test]
fn links_planted_in_the_target_are_never_followed() {
    let (pair, outside) = (Pair::new(), TempDir::new().unwrap());
    write(outside.path(), "file", "outside");
    write(outside.path(), "victim", "outside");
    for name in ["dir", "other"] {
        symlink(outside.path(), pair.sandbox.path().join(name)).unwrap();
    }
    symlink(outside.path().join("file"), pair.sandbox.path().join("file")).unwrap();
    let mut sink = |_| Ok(());
    let read = Packer::new(&open(pair.sandbox.path()), &mut sink).add_tree(&path("dir/file"));
    assert!(matches!(read, Err(Error::NotFound(_))));

    write(pair.host.path(), "dir/file", "new");
    write(pair.host.path(), "file", "new");
    let mut stage = Stage::new(&open(pair.sandbox.path())).unwrap();
    transfer(pair.host.path(), tree(pair.host.path()).iter(), &mut stage);
    stage.commit(&[path("other/victim")]).unwrap();
    assert_eq!(Vec::from_iter(versions(outside.path()).into_values()), ["outside", "outside"]);
    assert_eq!(fs::read_to_string(pair.sandbox.path().join("dir/file")).unwrap(), "new");
}

#[test]
fn members_may_come_in_any_order_and_the_last_of_a_name_wins() {
    let target = TempDir::new().unwrap();
    write(target.path(), "old/kept", "kept");
    let mut archive = tar::Builder::new(Vec::new());
    let members = [
        ("old/twice", Some("first")),
        ("old/new/deep/one", Some("one")),
        ("old", None),
        ("old/twice", Some("last")),
        ("old/new/two", Some("two")),
        ("old/three", Some("three")),
    ];
    for (name, content) in members {
        let mut header = tar::Header::new_gnu();
        header
            .set_entry_type(content.map_or(tar::EntryType::Directory, |_| tar::EntryType::Regular));
        header.set_mode(0o755);
        header.set_size(content.map_or(0, str::len) as u64);
        archive.append_data(&mut header, name, content.unwrap_or_default().as_bytes()).unwrap();
    }
    let mut stage = Stage::new(&open(target.path())).unwrap();
    stage.write(&archive.into_inner().unwrap()).unwrap();
    stage.commit(&[]).unwrap();

    let expected = [
        ("kept", "kept"),
        ("new/deep/one", "one"),
        ("new/two", "two"),
        ("three", "three"),
        ("twice", "last"),
    ];
    let expected = expected.map(|(name, text)| (target.path().join("old").join(name), text.into()));
    assert_eq!(versions(target.path()), expected.into());
}

#[test]
fn an_archive_cut_anywhere_fails_its_check_and_leaves_nothing() {
    let pair = Pair::new();
    write(pair.host.path(), "a/b/c/one", "1");
    write(pair.host.path(), "two", "2");
    let (archive, digest) = pack(pair.host.path(), tree(pair.host.path()).iter());
    for cut in (0..archive.len()).step_by(256) {
        let mut stage = Stage::new(&open(pair.sandbox.path())).unwrap();
        stage.write(&archive[..cut]).unwrap();
        assert!(matches!(stage.verify(&digest), Err(Error::Incomplete)));
        drop(stage);
        assert_eq!(fs::read_dir(&pair.sandbox).unwrap().count(), 0);
    }
}

#[test]
fn a_stage_left_by_a_killed_process_is_removed_and_a_live_one_is_not() {
    let pair = Pair::new();
    write(pair.host.path(), "live", "");
    let mut live = Stage::new(&open(pair.sandbox.path())).unwrap();
    transfer(pair.host.path(), tree(pair.host.path()).iter(), &mut live);
    write(pair.sandbox.path(), ".leasehold-stage-dead/a/b/c", "");
    drop(Stage::new(&open(pair.sandbox.path())).unwrap());
    live.commit(&[]).unwrap();
    assert_eq!(
        Vec::from_iter(versions(pair.sandbox.path()).into_keys()),
        [pair.sandbox.path().join("live")]
    );
}

#[test]
fn a_file_that_was_not_asked_for_is_refused() {
    let pair = Pair::new();
    write(pair.sandbox.path(), "extra", "");
    let (archive, _) = pack(pair.sandbox.path(), tree(pair.sandbox.path()).iter());
    let mut stage = Stage::new(&open(pair.host.path())).unwrap();
    stage.expect([]);
    assert!(stage.write(&archive).unwrap_err().to_string().contains("not asked for"));
}
