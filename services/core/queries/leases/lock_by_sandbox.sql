-- Locks a sandbox and its unended lease, if the sandbox is still under a claim, or else unchanged and in use.
-- $1 sandbox, $2 token, or else $3 version
SELECT l.id, l.state, l.reuse_key IS NOT NULL AS "has_reuse_key!", l.on_expiry,
    r.state AS sandbox_state, r.keep_mode AS last_kept_as
FROM leases l JOIN resources r ON r.id = l.sandbox_id
WHERE r.id = $1 AND l.id = r.lease_id AND l.ended_at IS NULL
    AND (r.claim = $2 OR r.version = $3 AND l.state = 'active')
FOR UPDATE OF l, r;
