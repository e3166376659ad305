-- The environments with a warm pool that share a quota with this one.
-- $1 environment, $2 its tenant, if the quota is the tenant's
SELECT e.id FROM environments e JOIN revisions v ON v.id = e.revision_id
WHERE (e.id = $1 OR e.tenant = $2) AND e.state = 'active' AND v.warm_pool_size > 0;
