-- Puts a created sandbox in its pool.
-- $1 id, $2 token, $3 until when earlier creates can land, $4 handle, $5 work_dir, $6 shell,
-- $7 hard deadline, $8 usable_until, $9 when it leaves the pool
UPDATE resources SET state = 'idle', actor = 'system', reason = 'it is ready for the pool',
    claim = NULL, tries = 0, last_error = NULL, due_at = now() + keep_alive_interval, create_settles_at = $3,
    handle = $4, work_dir = $5, shell = $6, hard_deadline = $7, usable_until = $8, expires_at = $9
WHERE id = $1 AND claim = $2;
