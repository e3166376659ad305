-- Adds sandboxes to the ledger, whose creates are due at once. One without a lease is for the pool.
-- $1 ids, $2 actor, $3 lease, $4 reuse key, $5 trace parent, $6 revision, $7 lifetime, $8 margin,
-- $9 keep-alive interval, $10 acquire timeout, $11 template, $12 settings
WITH recipe AS MATERIALIZED (
    SELECT e.tenant, e.id, e.name, v.provider, v.account_id, v.id AS revision_id, newest_secret_versions(e.tenant, v.secrets)
    FROM revisions v JOIN environments e ON e.id = v.environment_id WHERE v.id = $6
)
INSERT INTO resources (
    id, actor, lease_id, reuse_key, trace_parent,
    tenant, environment_id, environment, provider, account_id, revision_id, pinned_secrets, source_id,
    settings, kind, state, requested_deadline, usable_until, keep_alive_interval, due_at, reason, expires_at)
SELECT new_id, $2, $3::uuid, $4, $5, recipe.*, $11,
    $12, 'sandbox', 'creating', now() + $7::interval, now() + $7 - $8::interval, $9, now(),
    CASE WHEN $3 IS NULL THEN 'the pool was short' ELSE 'a lease needs it' END,
    CASE WHEN $3 IS NULL THEN now() + $10::interval END
FROM recipe, unnest($1::uuid[]) new_id;
