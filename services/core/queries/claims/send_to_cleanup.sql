-- Leaves a leased sandbox alone: one from the pool can be leased during a keep-alive, under the same claim.
-- $1 id, $2 token, $3 reason, $4 handle, if newly learned
UPDATE resources SET state = 'pending_cleanup', actor = 'system', reason = $3, handle = coalesce($4, handle),
    due_at = now(), claim = NULL, tries = 0, last_error = NULL, expires_at = NULL, stuck_at = NULL
WHERE id = $1 AND claim = $2 AND state <> 'leased';
