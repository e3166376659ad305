-- Puts off those of the next due leases that have been renewed, or were live during an outage. The latter
-- get a fresh TTL.
-- $1 limit
UPDATE leases l SET (expires_at, expiry_check_at) = (
    SELECT expiry, expiry FROM (SELECT CASE WHEN l.expires_at > now() THEN l.expires_at ELSE graced_expiry(l) END) next (expiry))
WHERE id = ANY(ARRAY(
        SELECT id FROM leases WHERE indexed_by('expiry_checks', id) AND state <> 'ended' AND expiry_check_at <= now()
        ORDER BY expiry_check_at LIMIT (SELECT $1::bigint) FOR NO KEY UPDATE SKIP LOCKED))
    AND (expires_at > now() OR graced_expiry(l) > expires_at);
