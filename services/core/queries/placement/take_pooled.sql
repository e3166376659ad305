-- Gives as many leases as it can a sandbox from the pool. An edit empties the pool in its own transaction,
-- but a worker's defaults can change without one.
-- $1 actors, $2 leases, $3 reuse keys, $4 trace parents, $5 environment, $6 how long each is needed,
-- $7 how long a lease without a reuse key may use one, $8 settings
UPDATE resources r SET state = 'leased', actor = taker.actor, reason = 'it was taken from the pool',
    lease_id = taker.lease_id, reuse_key = taker.reuse_key, trace_parent = taker.trace_parent, expires_at = NULL,
    usable_until = least(usable_until, CASE WHEN taker.reuse_key IS NULL THEN now() + $7::interval END)
FROM unnest($1::text[], $2::uuid[], $3::text[], $4::text[], ARRAY(
        SELECT id FROM resources
        WHERE indexed_by('pooled_sandboxes', id) AND environment_id = $5 AND state = 'idle'
            AND kind = 'sandbox' AND lease_id IS NULL AND likely(usable_until >= now() + $6::interval AND settings = $8)
        ORDER BY id LIMIT (SELECT cardinality($2)) FOR UPDATE SKIP LOCKED)
    ) AS taker (actor, lease_id, reuse_key, trace_parent, id)
WHERE r.id = taker.id
RETURNING r.lease_id AS "lease_id!", r.id;
