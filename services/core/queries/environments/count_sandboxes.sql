-- What counts against the environment's quota.
-- $1 tenant, $2 id
SELECT coalesce(sum(count), 0)::bigint AS "count!" FROM counted_resources
WHERE tenant = $1 AND environment_id = $2 AND kind = 'sandbox' AND state <= 'pending_cleanup';
