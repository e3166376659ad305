-- What counts against the environment's quota.
-- $1 id
SELECT count(*) AS "count!" FROM resources
WHERE indexed_by('resources_of_environment', id) AND environment_id = $1
    AND kind = 'sandbox' AND state <= 'pending_cleanup';
