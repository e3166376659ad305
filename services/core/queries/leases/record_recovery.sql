-- $1 id
WITH l AS (UPDATE leases SET recovered_at = now() WHERE id = $1 AND state <> 'ended' RETURNING *)
INSERT INTO new_events (type, actor, reason, tenant, environment, lease_id, resource_id)
SELECT 'sandbox_recovered', 'system', 'recent writes may have been lost', tenant, environment, id, sandbox_id
FROM l;
