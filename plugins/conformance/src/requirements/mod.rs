//! The requirements: each a rule of `provider.proto`, and a check that a worker follows it.

mod access;
mod agent;
mod exec;
mod files;
mod lifecycle;
mod processes;
mod scopes;
mod stopping;
mod table;
mod templates;

pub(crate) use self::table::{Check, Requirement};

pub(crate) fn all() -> impl Iterator<Item = &'static Requirement> {
    let tables = [
        lifecycle::ALL,
        scopes::ALL,
        stopping::ALL,
        access::ALL,
        templates::ALL,
        exec::ALL,
        processes::ALL,
        agent::ALL,
        files::ALL,
    ];
    tables.into_iter().flatten()
}
