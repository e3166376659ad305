-- Records attempts to which the provider answered "gone". A row with a wait becomes UNCONFIRMED,
-- and is checked again after that. It skips locked rows.
-- $1 ids, $2 tokens, $3 when each attempt began, $4 waits
WITH held AS (
    SELECT job.*
    FROM unnest($1::uuid[], $2::uuid[], $3::timestamptz[], $4::interval[]) AS job (id, claim, started_at, wait),
        LATERAL (SELECT FROM resources WHERE id = job.id AND claim = job.claim FOR NO KEY UPDATE SKIP LOCKED) r
), finished AS (
    UPDATE resources r SET actor = 'system', claim = NULL, attempt_started_at = NULL,
        due_at = now() + wait, tries = 0, last_error = NULL,
        state = CASE WHEN wait IS NULL THEN 'destroyed' ELSE 'unconfirmed' END::resource_state,
        reason = CASE WHEN wait IS NULL THEN 'the provider confirmed that it is gone'
            ELSE 'it is not there now, but a create went unanswered' END
    FROM held WHERE r.id = held.id
    RETURNING r.id, held.claim, held.started_at, r.attempts
), logged AS (
    INSERT INTO cleanup_attempts (resource_id, number, started_at)
    SELECT id, attempts, started_at FROM finished
)
SELECT id, claim AS "token!: ClaimToken" FROM finished;
