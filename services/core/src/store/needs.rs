//! What still needs a provider or a secret, and so forbids its removal.

use sqlx::PgConnection;

use crate::error::Result;

pub(super) enum Needed<'a> {
    Provider(&'a str),
    Secret { tenant: &'a str, name: &'a str },
}

/// The first thing that needs it, and the remedy, as the end of a sentence.
pub(super) async fn first_need(
    tx: &mut PgConnection,
    needed: Needed<'_>,
) -> Result<Option<String>> {
    let (provider, tenant, secret) = match needed {
        Needed::Provider(name) => (Some(name), None, None),
        Needed::Secret { tenant, name } => (None, Some(tenant), Some(name)),
    };
    let select = sqlx::query_scalar(concat!(
        "WITH users AS (
            SELECT v.id, v.account_id, e.name, e.tenant,
                e.revision_id = v.id AND e.state <> 'deleted' AS is_current,
                v.provider = $1 OR $3 IN (SELECT value FROM jsonb_each_text(v.secrets)) AS for_teardown
            FROM revisions v JOIN environments e ON e.id = v.environment_id
            WHERE v.provider = $1 OR e.tenant = $2 AND $3 IN (
                SELECT value FROM jsonb_each_text(v.secrets)
                UNION ALL SELECT value FROM jsonb_each_text(v.secret_env))
        )
        SELECT need FROM (
            SELECT 1, format('the environment %s of the tenant %s; change or delete that first',
                name, tenant)
            FROM users WHERE is_current
            UNION ALL
            SELECT 2, format('the %s %s, which is %s; try again once that is gone',
                r.kind, r.id, upper(r.state::text))
            FROM (SELECT account_id, array_agg(id) AS revisions FROM users WHERE for_teardown GROUP BY account_id) u,
                LATERAL (SELECT * FROM resources
                    WHERE indexed_by('resources_of_account', id) AND account_id = u.account_id
                        AND array_position(u.revisions, revision_id) > 0 AND",
        is_unfinished!(),
        "LIMIT 1) r
            WHERE NOT EXISTS (SELECT FROM users WHERE is_current)
            UNION ALL
            SELECT 3, format('the inventory of the account %s, until the hard deadline of its last '
                'sandbox has passed and a listing is clean; wait for that, or give it up with '
                '`leasehold sandbox abandon-account`',
                coalesce(a.name, a.id::text))
            FROM users u JOIN accounts a ON a.id = u.account_id
            WHERE u.for_teardown AND a.inventory_due_at IS NOT NULL
                AND NOT EXISTS (SELECT FROM revisions WHERE account_id = a.id AND id > u.id)
        ) needs (rank, need) ORDER BY rank LIMIT 1",
    ));
    Ok(select.bind(provider).bind(tenant).bind(secret).fetch_optional(tx).await?)
}
