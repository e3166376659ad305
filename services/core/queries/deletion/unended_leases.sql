-- $1 environment
SELECT id FROM leases
WHERE indexed_by('leases_of_environment', id) AND environment_id = $1 AND state < 'ended';
