-- $1 after name, $2 limit
SELECT name, max_sandboxes, (
    SELECT coalesce(sum(count), 0)::bigint FROM counted_resources
    WHERE tenant = t.name AND kind = 'sandbox' AND state <= 'pending_cleanup'
) AS "sandboxes!"
FROM tenants t WHERE name > coalesce($1, '') ORDER BY name LIMIT $2;
