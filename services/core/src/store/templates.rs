//! Using a template and deleting one, which its row's lock keeps apart.

use sqlx::{PgConnection, query_file, query_file_scalar};

use super::connections::begin;
use super::environments::{Environment, Spec};
use super::resources::Resource;
use super::{Error, Result, Store};
use crate::ids::{AccountId, EnvironmentId, ResourceId};
use crate::states::ResourceState;

/// An environment that is to make sandboxes from a template.
pub(super) struct TemplateUser<'a> {
    pub(super) environment: EnvironmentId,
    pub(super) tenant: &'a str,
    pub(super) account: AccountId,
    pub(super) spec: &'a Spec,
}

impl<'a> TemplateUser<'a> {
    pub(super) fn of(Environment { id, revision, .. }: &'a Environment) -> Self {
        let (tenant, spec) = (&revision.tenant, &revision.spec);
        Self { environment: *id, tenant, account: revision.account_id, spec }
    }

    /// Checks that it may use the template, which then cannot be deleted until the commit.
    pub(super) async fn lock(&self, tx: &mut PgConnection, id: ResourceId) -> Result<()> {
        let query = query_file!(
            "queries/templates/lock_for_use.sql",
            id.0,
            self.environment.0,
            self.tenant,
            &self.spec.template_environments,
        );
        match query.fetch_optional(tx).await? {
            None => {
                let name = format!("{id} in this environment, or in its template_environments");
                Err(Error::NotFound("template", name))
            }
            Some(it) if it.state != ResourceState::Ready => {
                Err(Error::TemplateNotReady(id, it.state))
            }
            Some(it) if it.account_id != self.account => Err(Error::TemplateInOtherAccount(id)),
            Some(_) => Ok(()),
        }
    }
}

impl Store {
    /// Sends a template to cleanup, unless it is an environment's current one.
    pub(crate) async fn delete_template(&self, actor: &str, template: &Resource) -> Result<()> {
        let (mut tx, id) = (begin(&self.pool).await?, template.id);
        query_file!("queries/templates/lock.sql", id.0).execute(&mut *tx).await?;
        let user = query_file_scalar!("queries/templates/find_user.sql", id.0, template.tenant);
        if let Some(environment) = user.fetch_optional(&mut *tx).await? {
            return Err(Error::TemplateIsCurrent(id, environment));
        }
        let query = query_file!("queries/resources/send_template_to_cleanup.sql", id.0, actor);
        query.execute(&mut *tx).await?;
        Ok(tx.commit().await?)
    }
}
