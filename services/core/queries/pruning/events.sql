-- It looks only at the oldest, which spares the log an index on time.
-- $1 retention, $2 limit
DELETE FROM events WHERE created_at < now() - $1::interval AND position = ANY(ARRAY(
    SELECT position FROM events ORDER BY position LIMIT (SELECT $2::bigint) FOR UPDATE SKIP LOCKED));
