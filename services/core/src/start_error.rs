//! What can keep a replica from starting.

/// Why a replica cannot start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The URL is not shown, since it may hold a password.
    #[error("the database URL is malformed; write it like postgres://USER:PASSWORD@HOST/DATABASE")]
    DatabaseUrl,
    /// The URL would let the connection leave this machine unencrypted.
    #[error(
        "the database is on another machine, and its URL does not insist on TLS; add \
         ?sslmode=verify-full, or pass --allow-plaintext-database"
    )]
    PlaintextDatabase,
    /// The URL asks for a protection that cannot be given.
    #[error("the database URL cannot be used safely: {0}")]
    DatabaseSecurity(String),
    /// Postgres cannot be reached, or refused us.
    #[error("cannot use Postgres ({0}); check that it runs, and the database URL")]
    Database(String),
    /// A later release has migrated the database.
    #[error(
        "the database has migration {0}, which this build does not know; run a newer Leasehold"
    )]
    SchemaTooNew(i64),
    /// A migration failed, and was rolled back.
    #[error(
        "cannot migrate the database ({0}); Leasehold needs a database of its own, and must own it"
    )]
    Migration(String),
    /// Something stored is encrypted under a key that was not given.
    #[error(
        "the database holds secrets encrypted under the key with the fingerprint {0}, which was not \
         given; add that key to --encryption-key-file or LEASEHOLD_ENCRYPTION_KEY"
    )]
    WrongKey(String),
}
