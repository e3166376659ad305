-- Undoes a claim under which nothing was sent, and the cleanup attempt if this claim began it.
-- $1 id, $2 token, $3 when it was claimed, $4 its tries at that time
UPDATE resources SET claim = NULL, due_at = now(), tries = $4,
    attempts = attempts - (attempt_started_at IS NOT DISTINCT FROM $3::timestamptz)::int,
    attempt_started_at = nullif(attempt_started_at, $3)
WHERE id = $1 AND claim = $2;
