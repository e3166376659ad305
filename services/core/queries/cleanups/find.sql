-- The pending cleanups that match every filter that is given.
-- $1 tenant, $2 lease, $3 holder, $4 environment name, $5 provider
SELECT id, provider, account_id, tries FROM resources
WHERE indexed_by('resources_in_state', id) AND state = 'pending_cleanup'
    AND ($1::text IS NULL OR tenant = $1)
    AND ($2::uuid IS NULL OR lease_id = $2)
    AND ($3::text IS NULL OR (SELECT holder FROM leases WHERE id = lease_id) = $3)
    AND ($4::text IS NULL OR environment = $4)
    AND ($5::text IS NULL OR provider = $5);
