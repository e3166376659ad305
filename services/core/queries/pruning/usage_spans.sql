-- It looks only at the oldest. The totals stay.
-- $1 retention, $2 limit
WITH pruned AS MATERIALIZED (
    SELECT id, upper(during) AS ended_at
    FROM (SELECT id, during FROM usage_spans ORDER BY id LIMIT (SELECT $2::bigint) FOR UPDATE SKIP LOCKED) oldest
    WHERE upper(during) < now() - $1::interval
), horizon AS (
    UPDATE usage_horizon SET pruned_until = (SELECT max(ended_at) FROM pruned) WHERE pruned_until < (SELECT max(ended_at) FROM pruned)
)
DELETE FROM usage_spans WHERE id = ANY(ARRAY(SELECT id FROM pruned));
