//! sqlx's macros check the core's queries against `services/core/.sqlx`, which has what Postgres says
//! of each. This makes that data. It is a crate of its own, since the core does not build without it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use leasehold_postgres::Postgres;
use sha2::{Digest, Sha256};
use sqlx::migrate::Migrator;
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, SqlSafeStr};

const REWRITE: &str = "LEASEHOLD_TEST_REWRITE";

/// Each file's path and text.
fn files_under(dir: &Path) -> BTreeMap<PathBuf, String> {
    let mut files = BTreeMap::new();
    for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            files.extend(files_under(&path));
        } else {
            files.insert(path.clone(), fs::read_to_string(path).unwrap());
        }
    }
    files
}

#[tokio::test]
async fn the_query_data_is_current() {
    let core = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../services/core");
    let (core, postgres) = (core.canonicalize().unwrap(), Postgres::throwaway().await.unwrap());
    let mut database = PgConnection::connect(postgres.url()).await.unwrap();
    Migrator::new(core.join("migrations")).await.unwrap().run(&mut database).await.unwrap();

    let (mut current, mut faults) = (BTreeMap::new(), String::new());
    for (path, query) in files_under(&core.join("queries")) {
        let name = path.strip_prefix(&core).unwrap().display();
        match database.describe(AssertSqlSafe(query.clone()).into_sql_str()).await {
            Err(error) => faults += &format!("\n{name}: {error}"),
            Ok(describe) => {
                let hash = hex::encode(Sha256::digest(&query));
                let data = serde_json::json!({
                    "db_name": "PostgreSQL", "query": query, "describe": describe, "hash": hash,
                });
                current.insert(core.join(format!(".sqlx/query-{hash}.json")), data);
            }
        }
    }
    assert!(faults.is_empty(), "Postgres refuses these queries:{faults}");

    if std::env::var_os(REWRITE).is_some() {
        fs::remove_dir_all(core.join(".sqlx")).unwrap();
        fs::create_dir(core.join(".sqlx")).unwrap();
        current.iter().for_each(|(path, data)| fs::write(path, format!("{data}\n")).unwrap());
    }
    let parse = |(path, text): (_, String)| (path, text.parse::<serde_json::Value>().unwrap());
    assert!(
        files_under(&core.join(".sqlx")).into_iter().map(parse).eq(current),
        "services/core/.sqlx is stale; rewrite it with `{REWRITE}=1 cargo test -p leasehold-queries`"
    );
}

#[test]
fn every_query_is_used() {
    let core = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../services/core");
    let source: String = files_under(&core.join("src/store")).into_values().collect();
    for path in files_under(&core.join("queries")).keys() {
        let name = path.strip_prefix(&core).unwrap().display().to_string();
        assert!(source.contains(&format!("{name:?}")), "the store does not use {name}");
    }
}
