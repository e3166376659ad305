-- Locks unended leases and their sandboxes. It misses a lease whose sandbox is replaced at the same moment.
-- $1 ids, $2 tenant
SELECT l.id, l.state, l.reuse_key IS NOT NULL AS "has_reuse_key!", l.on_expiry,
    r.state AS sandbox_state, r.keep_mode AS last_kept_as
FROM leases l JOIN resources r ON r.id = l.sandbox_id
WHERE l.id = ANY($1) AND l.tenant = coalesce($2, l.tenant) AND l.ended_at IS NULL
ORDER BY l.id FOR UPDATE OF l, r;
