-- $1 tenant, $2 name
SELECT e.id, e.name, e.state, e.revision_id, e.pool_failures, e.created_at,
    (SELECT max_sandboxes IS NOT NULL FROM tenants WHERE name = e.tenant) AS "tenant_has_quota!",
    is_over_budget(e.tenant, e.name) AS "is_over_budget!"
FROM environments e WHERE e.tenant = $1 AND e.name = $2 AND e.state <> 'deleted';
