-- Gives up a pending cleanup, and closes its open attempt.
-- $1 id, $2 actor, $3 reason
WITH pending AS (
    SELECT id, attempts, attempt_started_at FROM resources
    WHERE id = $1 AND state = 'pending_cleanup' FOR UPDATE
), closed AS (
    INSERT INTO cleanup_attempts (resource_id, number, started_at, error)
    SELECT id, attempts, attempt_started_at, 'ABANDONED: it was given up unfinished'
    FROM pending WHERE attempt_started_at IS NOT NULL
)
UPDATE resources SET state = 'abandoned', actor = $2, reason = $3,
    due_at = NULL, claim = NULL, attempt_started_at = NULL, stuck_at = NULL
WHERE id = (SELECT id FROM pending);
