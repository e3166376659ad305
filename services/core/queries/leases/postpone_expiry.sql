-- Puts off those of the next due leases that have been renewed, or were live during an outage. The latter
-- get a fresh TTL.
-- $1 limit
UPDATE leases l SET expires_at = graced_expiry(l), expiry_check_at = graced_expiry(l)
WHERE id = ANY(ARRAY(
        SELECT id FROM leases WHERE indexed_by('expiry_checks', id) AND state <> 'ended' AND expiry_check_at <= now()
        ORDER BY expiry_check_at LIMIT (SELECT $1::bigint) FOR NO KEY UPDATE SKIP LOCKED))
    AND (expires_at > now() OR graced_expiry(l) > expires_at);
