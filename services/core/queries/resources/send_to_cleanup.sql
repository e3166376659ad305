-- Sends a resource to cleanup, if it has not changed since it was read.
-- $1 id, $2 version, $3 actor, $4 reason, $5 handle, if newly learned
UPDATE resources SET state = 'pending_cleanup', actor = $3, reason = $4, handle = coalesce($5, handle),
    due_at = now(), claim = NULL, tries = 0, last_error = NULL, expires_at = NULL, stuck_at = NULL
WHERE id = $1 AND version = $2;
