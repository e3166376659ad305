-- Makes running sandboxes due at their next keep-alive, if they need any. It skips locked rows.
-- $1 ids, $2 tokens
WITH held AS MATERIALIZED (
    SELECT job.* FROM unnest($1::uuid[], $2::uuid[]) AS job (id, claim),
        LATERAL (SELECT FROM resources WHERE id = job.id AND claim = job.claim FOR NO KEY UPDATE SKIP LOCKED) r
)
UPDATE resources r SET claim = NULL, due_at = now() + keep_alive_interval, tries = 0, last_error = NULL
FROM held WHERE r.id = held.id
RETURNING r.id, held.claim AS "token!: ClaimToken";
