-- Returns the name of the sandbox's share, which may be an earlier one. The transaction has locked the lease.
-- $1 name, $2 lease, $3 public ports, $4 resume on use, $5 actor, $6 key
WITH l AS (
    SELECT * FROM leases WHERE id = $2
), new AS (
    INSERT INTO shares (name, sandbox_id, tenant, public_ports, resume_on_use, key_ids)
    SELECT $1, sandbox_id, tenant, $3, $4, ARRAY[$6::uuid] FROM l
    ON CONFLICT (sandbox_id) DO NOTHING
    RETURNING name
), event AS (
    INSERT INTO new_events (type, actor, reason, tenant, environment, lease_id, resource_id, subject)
    SELECT 'share_created', $5, CASE WHEN $3 THEN 'its ports are public' ELSE 'its ports need a token' END,
        tenant, environment, id, sandbox_id, NULL
    FROM l, new
)
SELECT coalesce((SELECT name FROM new), (SELECT name FROM shares WHERE sandbox_id = l.sandbox_id)) AS "name!" FROM l;
