//! Removes what is left over: overdue sandboxes, unused layers, and at the end a whole store's.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use uuid::Uuid;

use crate::error::Context;
use crate::helper::{self, Start};
use crate::record::{Base, Record};
use crate::store::{Entry, Kind, Store};
use crate::{sandbox, template};

/// The deployment of the worker's own tests' sandboxes, which no ledger knows of.
pub(crate) const SELF_TEST: Uuid = Uuid::nil();
/// How long a destroy that no core asked for waits for a lock.
pub(crate) const LOCK_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) fn sweep(store: &Store, image_ttl: Duration) -> io::Result<()> {
    // A self-test that is still going holds its lock. One that was killed may have no record.
    let is_due = |entry: &Entry| {
        entry.deployment == SELF_TEST
            || matches!(entry.record::<Record>(), Ok(Some(record)) if record.is_overdue())
    };
    for entry in store.all(Kind::Sandbox)?.into_iter().filter(is_due) {
        match sandbox::destroy(store, &entry, Duration::ZERO) {
            Ok(()) => tracing::info!(id = %entry.id, "destroyed an overdue sandbox"),
            Err(error) => {
                tracing::warn!(id = %entry.id, %error, "cannot destroy an overdue sandbox")
            }
        }
    }
    collect_template_layers(store)?;
    store.register_with_images()?;
    store.image_layers().collect(image_ttl, || in_use(&store.image_users()?, Base::image_layers))
}

pub(crate) fn collect_template_layers(store: &Store) -> io::Result<()> {
    let in_use = || in_use(std::slice::from_ref(store), |base| &base.layers);
    store.template_layers().collect(Duration::ZERO, in_use)
}

/// The layers that any record names. One that cannot be read might name any, so that is an error.
fn in_use(stores: &[Store], layers: fn(&Base) -> &[String]) -> io::Result<HashSet<String>> {
    let mut names = HashSet::new();
    for store in stores {
        for entry in [store.all(Kind::Sandbox)?, store.all(Kind::Template)?].concat() {
            let base = entry.record::<Base>().map_err(io::Error::other)?;
            names.extend(base.iter().flat_map(layers).cloned());
        }
    }
    Ok(names)
}

/// Destroys every sandbox and template in a worker's state directory, of every deployment, and the
/// images that it does not share.
///
/// It blocks, and needs no worker. It goes on past a failure, and returns the first. What it leaves
/// can be removed with [`std::fs::remove_dir_all`].
pub fn destroy_all(state_dir: &Path) -> io::Result<()> {
    let store = Store { root: state_dir.to_owned() };
    let mut outcome = Ok(());
    for kind in [Kind::Sandbox, Kind::Template] {
        for entry in store.all(kind)? {
            let destroyed = match kind {
                Kind::Sandbox => sandbox::destroy(&store, &entry, LOCK_TIMEOUT),
                Kind::Template => template::destroy(&store, &entry, LOCK_TIMEOUT),
            };
            outcome =
                outcome.and(destroyed.context(format_args!("destroy {}", entry.path.display())));
        }
    }
    outcome = outcome.and(collect_template_layers(&store));
    if !store.images().is_symlink() {
        outcome = outcome.and(store.image_layers().collect(Duration::ZERO, || Ok(HashSet::new())));
    }
    // Files of subordinate ids can be removed only in a user namespace that has those.
    match (&outcome, helper::start()) {
        (Err(error), Some(Start::Ordinary))
            if error.kind() == ErrorKind::PermissionDenied
                && helper::destroy_as_worker(state_dir)? =>
        {
            Ok(())
        }
        _ => outcome,
    }
}

#[cfg(test)]
mod tests {
    use leasehold_sdk::NotAfter;

    use super::*;

    #[test]
    fn the_sweep_takes_a_killed_self_test_and_no_other_half_made_sandbox() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let entries = [SELF_TEST, SELF_TEST, Uuid::new_v4()]
            .map(|deployment| store.entry(Kind::Sandbox, deployment, Uuid::new_v4()));
        let [killed, _running, callers] =
            entries.each_ref().map(|it| it.create_and_lock(NotAfter::NEVER).unwrap());
        drop((killed, callers));
        sweep(&store, Duration::ZERO).unwrap();
        assert_eq!(entries.map(|it| it.path.exists()), [false, true, true]);
    }
}
