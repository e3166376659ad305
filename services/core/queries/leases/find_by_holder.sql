-- A holder's unended leases.
-- $1 tenant, $2 holder, $3 limit
SELECT id FROM leases
WHERE indexed_by('leases_of_holder', id) AND tenant = $1 AND holder = $2 AND state < 'ended'
ORDER BY state, id LIMIT (SELECT $3::bigint);
