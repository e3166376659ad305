-- Makes those who add sandboxes take turns, if a quota applies. Returns the tenant's.
-- $1 name, $2 whether the environment has a quota
SELECT max_sandboxes FROM tenants WHERE name = $1 AND (max_sandboxes IS NOT NULL OR $2) FOR NO KEY UPDATE;
