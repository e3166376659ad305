//! Which versions of an environment's secrets a call tries, and in what order.

use std::collections::BTreeMap;

use leasehold_proto::provider::v1::ErrorReason;
use secrecy::ExposeSecret;

use super::{CallError, Workers};
use crate::error::{Error, Result};
use crate::keyring::Owner;
use crate::store::environments::Revision;
use crate::store::secrets::SecretVersion;

/// Values, by the names under which they are passed on.
pub(crate) type Secrets = BTreeMap<String, String>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// The call brings the resource into being.
    Create,
    /// The resource may already exist.
    Use,
}

pub(super) struct Candidate {
    pub(super) secrets: Secrets,
    /// Whether a "not found" in answer to these credentials is evidence.
    pub(super) proves_absence: bool,
}

impl Workers {
    /// The newest values, then those pinned by the row, then those pinned by its revision.
    ///
    /// If the worker cannot know its account, nothing but the row's own pin says where the
    /// resource is: only that may make it, and only that can find it gone.
    pub(super) async fn credentials(
        &self,
        revision: &Revision,
        pinned: &[i64],
        purpose: Purpose,
    ) -> Result<Vec<Candidate>, CallError> {
        let (tenant, references) = (&revision.tenant, &revision.spec.secrets);
        let pins = [pinned, &revision.validation.pinned_secrets];
        let versions = self.versions(tenant, references, &pins.concat()).await?;
        let open = |is_chosen: &dyn Fn(&SecretVersion) -> bool| {
            let opened = self.open(tenant, references, &versions, is_chosen).map(Result::ok);
            opened.map_err(|error| {
                CallError::new(ErrorReason::Credentials, &revision.spec.provider, error.message)
            })
        };
        let newest = open(&|it| it.is_newest)?;
        let of_row = open(&|it| pins[0].contains(&it.id))?;
        let of_revision = open(&|it| pins[1].contains(&it.id))?;

        let knows_account = revision.validation.account.is_some();
        let order = match purpose {
            _ if knows_account => [newest, of_row.clone(), of_revision],
            Purpose::Use => [newest, of_row.clone(), None],
            Purpose::Create => [of_row.clone(), None, None],
        };
        let mut candidates: Vec<Candidate> = Vec::new();
        for secrets in order.into_iter().flatten() {
            if candidates.iter().all(|earlier| earlier.secrets != secrets) {
                let proves_absence = knows_account || of_row.as_ref() == Some(&secrets);
                candidates.push(Candidate { secrets, proves_absence });
            }
        }
        Ok(candidates)
    }

    /// The newest value of each secret referred to, and the ids by which to pin those versions.
    pub(crate) async fn newest_secrets(
        &self,
        tenant: &str,
        references: &BTreeMap<String, String>,
    ) -> Result<(Secrets, Vec<i64>)> {
        let versions = self.versions(tenant, references, &[]).await?;
        let secrets = self.open(tenant, references, &versions, &|it| it.is_newest)?;
        let secrets = secrets.map_err(|missing| Error::not_found("secret", missing))?;
        Ok((secrets, versions.iter().map(|version| version.id).collect()))
    }

    async fn versions(
        &self,
        tenant: &str,
        references: &BTreeMap<String, String>,
        pinned: &[i64],
    ) -> Result<Vec<SecretVersion>> {
        if references.is_empty() {
            return Ok(Vec::new());
        }
        let names: Vec<_> = references.values().cloned().collect();
        Ok(self.store.secret_versions(tenant, &names, pinned).await?)
    }

    /// Decrypts the chosen version of each secret, or else names one that has no such version.
    fn open<'a>(
        &self,
        tenant: &str,
        references: &'a BTreeMap<String, String>,
        versions: &[SecretVersion],
        is_chosen: &dyn Fn(&SecretVersion) -> bool,
    ) -> Result<Result<Secrets, &'a str>> {
        let mut secrets = Secrets::new();
        for (key, name) in references {
            let Some(version) = versions.iter().find(|it| it.name == *name && is_chosen(it)) else {
                return Ok(Err(name));
            };
            let value = self.keyring.open(Owner::Secret { tenant, name }, &version.sealed)?;
            secrets.insert(key.clone(), value.expose_secret().to_owned());
        }
        Ok(Ok(secrets))
    }
}
