-- $1 id, $2 token, $3 when the attempt began, $4 error, $5 cooldown, $6 whether it is now stuck
WITH failed AS (
    UPDATE resources SET claim = NULL, attempt_started_at = NULL, due_at = now() + $5::interval,
        tries = tries + 1, last_error = $4, stuck_at = coalesce(stuck_at, CASE WHEN $6 THEN now() END)
    WHERE id = $1 AND claim = $2
    RETURNING id, attempts
)
INSERT INTO cleanup_attempts (resource_id, number, started_at, error)
SELECT id, attempts, $3, $4 FROM failed;
