-- Locks leases that were due at the last heartbeat, and their sandboxes. It skips locked rows.
-- $1 limit
SELECT l.id, l.state, l.reuse_key IS NOT NULL AS "has_reuse_key!", l.on_expiry,
    r.state AS sandbox_state, r.keep_mode AS last_kept_as
FROM leases l JOIN resources r ON r.id = l.sandbox_id
WHERE l.id = ANY(ARRAY(
        SELECT id FROM leases
        WHERE indexed_by('expiry_checks', id) AND state <> 'ended'
            AND expiry_check_at <= now()
        ORDER BY expiry_check_at LIMIT (SELECT $1::bigint) FOR UPDATE SKIP LOCKED))
    AND l.expires_at <= (SELECT least(heartbeat_at, now()) FROM deployment)
    AND l.ended_at IS NULL AND graced_expiry(l) = l.expires_at
FOR UPDATE OF l, r SKIP LOCKED;
