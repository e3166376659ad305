-- Moves the oldest committed events to the log, numbering them, and says how many it found.
-- The lock on `event_head` is held until commit, so positions become visible in order. The advisory lock
-- makes replicas take turns, or they could lock the same events in different orders.
-- $1 limit
WITH batch AS MATERIALIZED (
    SELECT count(*), min(id), max(id), pg_advisory_xact_lock(hashtextextended('events', 0))
    FROM (SELECT id FROM new_events ORDER BY id LIMIT (SELECT $1::bigint)) oldest
), moved AS (
    DELETE FROM new_events WHERE id BETWEEN (SELECT min FROM batch) AND (SELECT max FROM batch)
    RETURNING *
), head AS (
    UPDATE event_head SET position = position + (SELECT count(*) FROM moved)
    WHERE EXISTS (SELECT FROM moved)
    RETURNING position - (SELECT count(*) FROM moved) AS before
), placed AS (
    INSERT INTO events
    SELECT (SELECT before FROM head) + row_number() OVER (ORDER BY id), created_at,
        type, actor, reason, tenant, environment, lease_id, resource_id, subject
    FROM moved
)
SELECT count AS "count!" FROM batch;
