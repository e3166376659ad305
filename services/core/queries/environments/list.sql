-- A page of environments, newest first.
-- $1 after id, $2 limit, $3 tenant
SELECT e.id, e.name, e.state, e.revision_id, e.pool_failures, e.created_at,
    (SELECT max_sandboxes IS NOT NULL FROM tenants WHERE name = e.tenant) AS "tenant_has_quota!",
    is_over_budget(e.tenant, e.name) AS "is_over_budget!"
FROM environments e
WHERE id = ANY(CASE
    WHEN $3::text IS NULL THEN ARRAY(
        SELECT id FROM environments
        WHERE likely(state <> 'deleted') AND id < coalesce($1::uuid, 'ffffffff-ffff-ffff-ffff-ffffffffffff')
        ORDER BY id DESC LIMIT (SELECT $2::bigint))
    ELSE ARRAY(
        SELECT id FROM environments WHERE tenant = $3 AND state <> 'deleted' AND ($1 IS NULL OR id < $1)
        ORDER BY id DESC LIMIT (SELECT $2))
END)
ORDER BY id DESC;
