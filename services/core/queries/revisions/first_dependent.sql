-- The first thing that still needs a provider or a secret: an environment, else an unfinished resource,
-- else an account's inventory. Only the columns of that kind are set.
-- $1 provider, or else $2 tenant and $3 secret
WITH users AS (
    SELECT v.id, v.account_id, e.name, e.tenant,
        e.revision_id = v.id AND e.state <> 'deleted' AS is_current,
        v.provider = $1::text OR $3::text IN (SELECT value FROM jsonb_each_text(v.secrets)) AS for_cleanup
    FROM revisions v JOIN environments e ON e.id = v.environment_id
    WHERE v.provider = $1 OR e.tenant = $2 AND $3 IN (
        SELECT value FROM jsonb_each_text(v.secrets)
        UNION ALL SELECT value FROM jsonb_each_text(v.secret_env))
)
SELECT name AS "name!", tenant, kind, state FROM (
    SELECT 1, name, tenant, NULL::resource_kind, NULL::resource_state FROM users WHERE is_current

    UNION ALL
    SELECT 2, r.id::text, NULL, r.kind, r.state
    FROM (SELECT account_id, array_agg(id) AS revisions FROM users WHERE for_cleanup GROUP BY account_id) u,
        LATERAL (
            SELECT * FROM resources
            WHERE indexed_by('resources_of_account', id) AND account_id = u.account_id
                AND array_position(u.revisions, revision_id) > 0 AND state < 'destroyed'
            LIMIT 1) r
    WHERE NOT EXISTS (SELECT FROM users WHERE is_current)

    UNION ALL
    SELECT 3, coalesce(a.name, a.id::text), NULL, NULL, NULL
    FROM users u JOIN accounts a ON a.id = u.account_id
    WHERE u.for_cleanup AND a.inventory_due_at IS NOT NULL
        AND NOT EXISTS (SELECT FROM revisions WHERE account_id = a.id AND id > u.id)
) dependents (rank, name, tenant, kind, state)
ORDER BY rank LIMIT 1;
