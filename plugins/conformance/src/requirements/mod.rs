//! The requirements: each a rule of `provider.proto`, and a check that a worker keeps it.

mod access;
mod exec;
mod files;
mod lifecycle;
mod processes;
mod scopes;
mod stopping;
mod templates;

use futures::future::LocalBoxFuture;
use leasehold_proto::provider::v1::Capability;

use crate::failure::Checked;
use crate::sandbox::Sandbox;
use crate::worker::Worker;

pub(crate) struct Requirement {
    pub(crate) name: &'static str,
    pub(crate) needs: &'static [Capability],
    pub(crate) rule: &'static str,
    pub(crate) check: Check,
}

pub(crate) enum Check {
    /// It gets a deployment that has nothing yet.
    OnWorker(fn(&Worker) -> LocalBoxFuture<'_, Checked>),
    /// It gets an empty directory in a sandbox that others use too. That takes Exec.
    InSandbox(fn(&Sandbox) -> LocalBoxFuture<'_, Checked>),
}

pub(crate) fn all() -> impl Iterator<Item = &'static Requirement> {
    let tables = [
        lifecycle::ALL,
        scopes::ALL,
        stopping::ALL,
        access::ALL,
        templates::ALL,
        exec::ALL,
        processes::ALL,
        files::ALL,
    ];
    tables.into_iter().flatten()
}

/// Makes a module's table. Each row is `NAME [CAPABILITIES] KIND(FUNCTION): RULE;`.
macro_rules! requirements {
    ($($name:literal [$($need:ident),*] $kind:ident($check:ident): $rule:literal;)*) => {
        pub(super) const ALL: &[super::Requirement] = &[$(super::Requirement {
            name: $name,
            needs: &[$(leasehold_proto::provider::v1::Capability::$need),*],
            rule: $rule,
            check: super::Check::$kind(|subject| Box::pin($check(subject))),
        }),*];
    };
}
use requirements;
