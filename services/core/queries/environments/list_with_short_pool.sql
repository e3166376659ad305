-- The environments whose warm pool is short, is not backing off, and is within its budgets.
SELECT e.id, e.name, e.state, e.revision_id, e.pool_failures, e.created_at,
    (SELECT max_sandboxes IS NOT NULL FROM tenants WHERE name = e.tenant) AS "tenant_has_quota!",
    is_over_budget(e.tenant, e.name) AS "is_over_budget!"
FROM environments e JOIN revisions v ON v.id = e.revision_id
WHERE e.state = 'active' AND e.pool_due_at <= now() AND v.warm_pool_size > 0 AND NOT is_over_budget(e.tenant, e.name)
    AND v.warm_pool_size > (
        SELECT count(*) FROM resources
        WHERE indexed_by('pooled_sandboxes', id) AND state IN ('creating', 'idle') AND kind = 'sandbox' AND lease_id IS NULL
            AND environment_id = e.id);
