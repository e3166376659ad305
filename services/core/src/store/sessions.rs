//! The console's sign-ins and sessions. The store sees only their tokens' hashes.

use std::time::Duration;

use sqlx::{PgConnection, query_file, query_file_as, query_file_scalar};
use time::OffsetDateTime;

use super::batch::{Job, Outcomes, column};
use super::keys::TokenHash;
use super::{Result, Store};
use crate::ids::KeyId;
use crate::states::Role;

const MAX_FOR_A_KEY: i64 = 100;

#[derive(Clone)]
pub(crate) struct Session {
    token_sha256: Vec<u8>,
    pub(crate) key_id: KeyId,
    pub(crate) tenant: Option<String>,
    pub(crate) role: Role,
    pub(crate) is_signed_in: bool,
    pub(crate) expires_at: OffsetDateTime,
}

/// Batched, since anyone can make a gateway ask for made-up tokens.
pub(super) struct Lookup(TokenHash);

impl Job for Lookup {
    type Kind = ();
    type Id = Vec<u8>;
    type Outcome = Session;

    fn kind(&self) {}

    fn id(&self) -> Vec<u8> {
        self.0.to_vec()
    }

    async fn run(connection: &mut PgConnection, jobs: &[Self]) -> Result<Outcomes<Self>> {
        let hashes = column(jobs, Self::id);
        let query = query_file_as!(Session, "queries/sessions/get_by_token.sql", &hashes);
        let found = query.fetch_all(connection).await?;
        Ok(found.into_iter().map(|it| (it.token_sha256.clone(), it)).collect())
    }
}

impl Store {
    /// Returns when it expires.
    pub(crate) async fn insert_sign_in(
        &self,
        hash: TokenHash,
        key: KeyId,
        ttl: Duration,
    ) -> Result<OffsetDateTime> {
        let query =
            query_file_scalar!("queries/sessions/insert.sql", &hash, key.0, ttl, MAX_FOR_A_KEY);
        Ok(query.fetch_one(&self.pool).await?)
    }

    /// Returns when the session expires. `None` if the sign-in has been used.
    pub(crate) async fn sign_in(
        &self,
        used: TokenHash,
        new: TokenHash,
        ttl: Duration,
    ) -> Result<Option<OffsetDateTime>> {
        let query =
            query_file_scalar!("queries/sessions/sign_in.sql", &used, &new, ttl, MAX_FOR_A_KEY);
        Ok(query.fetch_optional(&self.pool).await?)
    }

    /// `None` if it is unknown, or has ended.
    pub(crate) async fn session_with_token(&self, hash: TokenHash) -> Result<Option<Session>> {
        self.batchers.sessions.read(Lookup(hash)).await
    }

    pub(crate) async fn delete_session(&self, hash: TokenHash) -> Result<()> {
        query_file!("queries/sessions/delete.sql", &hash).execute(&self.pool).await?;
        Ok(())
    }
}
