-- A lease with a request id can hold its sandbox's row back. So that such rows are not read over and over,
-- it looks at the two ends: the rows that have just fallen due, and those that have waited longest.
-- $1 retention, $2 limit
WITH due AS NOT MATERIALIZED (
    SELECT id, state_changed_at FROM resources
    WHERE indexed_by('destroyed_resources', id) AND state = 'destroyed' AND state_changed_at < now() - $1::interval
)
DELETE FROM resources WHERE id = ANY(ARRAY(
    SELECT id FROM resources r
    WHERE state = 'destroyed' AND id = ANY(ARRAY(
            (SELECT id FROM due ORDER BY state_changed_at LIMIT (SELECT $2::bigint))
            UNION (SELECT id FROM due ORDER BY state_changed_at DESC LIMIT (SELECT $2))))
        AND (SELECT true FROM leases WHERE sandbox_id = r.id LIMIT 1) IS NULL
    FOR UPDATE SKIP LOCKED));
