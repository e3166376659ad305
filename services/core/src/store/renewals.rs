//! Moving leases' expiry.

use std::collections::HashMap;
use std::time::Duration;

use sqlx::{Connection, PgConnection, query_file, query_file_as};

use super::batch::{Job, Outcomes, column};
use super::connections::{BEGIN_BRIEF, with_timeout};
use super::leases::Lease;
use super::{BATCH, Error, Result, Store};
use crate::ids::{LeaseId, RevisionId};

/// Of a renewal's first try. It is short, since leases expire while a silent connection holds it up.
pub(super) const FIRST_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Renewal {
    lease: LeaseId,
    tenant: Option<String>,
    ttl: Option<Duration>,
}

impl Job for Renewal {
    type Kind = ();
    type Id = Self;
    type Outcome = Lease;

    fn kind(&self) {}

    fn id(&self) -> Self {
        self.clone()
    }

    async fn run(connection: &mut PgConnection, jobs: &[Self]) -> Result<Outcomes<Self>> {
        // One job for each lease, so that no tenant gets the answer to another's.
        let by_lease: HashMap<_, _> = jobs.iter().map(|it| (it.lease, it)).collect();
        let jobs = Vec::from_iter(by_lease.values());
        let query = query_file_as!(
            Lease,
            "queries/leases/renew.sql",
            &column(&jobs, |it| it.lease.0),
            column(&jobs, |it| it.tenant.as_deref()) as _,
            column(&jobs, |it| it.ttl) as _,
        );
        let leases = query.fetch_all(connection).await?;
        Ok(leases.into_iter().map(|it| (by_lease[&it.id].clone(), it)).collect())
    }

    async fn run_alone(self, connection: &mut PgConnection) -> Result<Outcomes<Self>> {
        let mut tx = connection.begin_with(BEGIN_BRIEF).await?;
        let lock = query_file!("queries/leases/lock_for_renewal.sql", self.lease.0, self.tenant);
        lock.execute(&mut *tx).await?;
        let outcomes = Self::run(&mut tx, &[self]).await?;
        tx.commit().await?;
        Ok(outcomes)
    }
}

impl Store {
    /// `None` if the lease has ended, is at its end of life, or is another tenant's.
    pub(crate) async fn renew_lease(
        &self,
        tenant: Option<&str>,
        lease: LeaseId,
        ttl: Option<Duration>,
    ) -> Result<Option<Lease>> {
        let renewal = Renewal { lease, tenant: tenant.map(Into::into), ttl };
        match self.batchers.renewals.write(renewal.clone()).await {
            // A second renewal does no harm, and has time for a database that is only slow.
            Err(Error::Unavailable(_)) => self.batchers.repeated_renewals.write(renewal).await,
            renewed => renewed,
        }
    }

    /// Puts off a batch of the due leases that were renewed or that an outage touched, and says how many.
    pub(crate) async fn postpone_expiry(&self) -> Result<u64> {
        let query = query_file!("queries/leases/postpone_expiry.sql", BATCH);
        Ok(with_timeout(query.execute(&self.reserve)).await?.rows_affected())
    }
}
