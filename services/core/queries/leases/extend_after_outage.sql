-- Gives a fresh TTL to those of the next due leases that were live during an outage.
-- $1 limit
UPDATE leases l SET expires_at = graced_expiry(l)
WHERE id = ANY(ARRAY(
        SELECT id FROM leases WHERE indexed_by('expiring_leases', id) AND state <> 'ended' AND expires_at <= now()
        ORDER BY expires_at LIMIT (SELECT $1::bigint) FOR NO KEY UPDATE SKIP LOCKED))
    AND graced_expiry(l) > expires_at;
