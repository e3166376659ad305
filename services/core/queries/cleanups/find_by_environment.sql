-- $1 tenant, $2 environment id
SELECT id, provider, account_id, tries FROM resources
WHERE indexed_by('resources_of_environment', id) AND state = 'pending_cleanup'
    AND ($1::text IS NULL OR tenant = $1) AND environment_id = $2;
