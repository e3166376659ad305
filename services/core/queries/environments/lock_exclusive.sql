-- Keeps out whoever would add a lease or a resource. See `lock_shared.sql` for the advisory lock.
-- $1 id
WITH queued AS MATERIALIZED (SELECT pg_advisory_xact_lock(hashtextextended($1::uuid::text, 0)))
SELECT FROM environments, queued WHERE id = $1 FOR UPDATE OF environments;
