-- Keeps edits and deletes out, if the environment is still active and as it was read.
-- The advisory lock only makes the queue fair: new sharers of a row would pass an exclusive waiter.
-- $1 id, $2 revision, $3 whether its tenant has a quota, $4 whether a budget is reached
WITH queued AS MATERIALIZED (SELECT pg_advisory_xact_lock_shared(hashtextextended($1::uuid::text, 0)))
SELECT FROM environments, queued
WHERE id = $1 AND revision_id = $2 AND state = 'active'
    AND $3 = (SELECT max_sandboxes IS NOT NULL FROM tenants WHERE name = tenant) AND $4 = is_over_budget(tenant, name)
FOR SHARE OF environments;
