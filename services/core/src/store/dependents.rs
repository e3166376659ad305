//! What still needs a provider or a secret, and so forbids its removal.

use sqlx::{PgConnection, query_file};

use super::{Dependent, Error, Result};

pub(super) enum Dependency<'a> {
    Provider(&'a str),
    Secret { tenant: &'a str, name: &'a str },
}

/// Call it after the delete, which waits for those who are about to use the thing, so that it sees them.
pub(super) async fn ensure_unused(tx: &mut PgConnection, dependency: Dependency<'_>) -> Result<()> {
    let (kind, name, provider, tenant, secret) = match dependency {
        Dependency::Provider(name) => ("provider", name, Some(name), None, None),
        Dependency::Secret { tenant, name } => ("secret", name, None, Some(tenant), Some(name)),
    };
    let query = query_file!("queries/revisions/first_dependent.sql", provider, tenant, secret);
    let Some(row) = query.fetch_optional(tx).await? else { return Ok(()) };
    let dependent = match (row.tenant, row.kind.zip(row.state)) {
        (Some(tenant), _) => Dependent::Environment { tenant, name: row.name },
        (None, Some((kind, state))) => Dependent::Resource { kind, id: row.name, state },
        (None, None) => Dependent::Inventory { account: row.name },
    };
    Err(Error::InUse { kind, name: name.into(), by: dependent })
}
