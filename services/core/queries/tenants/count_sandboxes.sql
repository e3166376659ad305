-- What counts against the tenant's quota.
-- $1 name
SELECT coalesce(sum(count), 0)::bigint AS "count!" FROM counted_resources
WHERE tenant = $1 AND kind = 'sandbox' AND state <= 'pending_cleanup';
