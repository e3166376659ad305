-- $1 retention, $2 limit
DELETE FROM event_marks WHERE marked_at < now() - $1::interval AND position = ANY(ARRAY(
    SELECT position FROM event_marks ORDER BY position LIMIT (SELECT $2::bigint) FOR UPDATE SKIP LOCKED));
