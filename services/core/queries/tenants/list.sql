-- $1 after name, $2 limit
SELECT name, max_sandboxes, (
    SELECT count(*) FROM resources
    WHERE indexed_by('resources_of_tenant', id) AND tenant = t.name
        AND kind = 'sandbox' AND state <= 'pending_cleanup'
) AS "sandboxes!"
FROM tenants t WHERE name > coalesce($1, '') ORDER BY name LIMIT $2;
