-- What counts against the tenant's quota.
-- $1 name
SELECT count(*) AS "count!" FROM resources
WHERE indexed_by('resources_of_tenant', id) AND tenant = $1 AND kind = 'sandbox' AND state <= 'pending_cleanup';
