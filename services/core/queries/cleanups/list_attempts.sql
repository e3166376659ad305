-- $1 resource
SELECT number, started_at, ended_at, error FROM cleanup_attempts
WHERE resource_id = $1 ORDER BY number DESC LIMIT 1000;
