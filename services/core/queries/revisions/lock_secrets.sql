-- Keeps secrets from being deleted, and returns those that exist.
-- $1 tenant, $2 names
SELECT name FROM secrets WHERE tenant = $1 AND name = ANY($2) FOR KEY SHARE;
