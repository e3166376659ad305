-- $1 id, $2 actor, $3 reason
INSERT INTO new_events (type, actor, reason, tenant, environment, lease_id, resource_id)
SELECT 'access_granted', $2, $3, tenant, environment, id, sandbox_id FROM leases WHERE id = $1 AND state = 'active';
