-- $1 how long a cleanup may be pending, $2 limit
UPDATE resources SET stuck_at = now()
WHERE id = ANY(ARRAY(
    SELECT id FROM resources
    WHERE indexed_by('unstuck_cleanups', id) AND state = 'pending_cleanup' AND stuck_at IS NULL
        AND state_changed_at <= now() - $1::interval
    ORDER BY state_changed_at LIMIT (SELECT $2::bigint) FOR UPDATE SKIP LOCKED));
