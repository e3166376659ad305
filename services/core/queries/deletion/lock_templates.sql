-- Keeps an environment's templates from being made current elsewhere.
-- $1 environment
SELECT FROM resources
WHERE indexed_by('resources_of_environment', id) AND environment_id = $1 AND state = 'ready'
FOR NO KEY UPDATE;
