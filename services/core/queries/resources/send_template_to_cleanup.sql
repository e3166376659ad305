-- $1 id, $2 actor
UPDATE resources SET state = 'pending_cleanup', actor = $2, reason = 'it was deleted',
    due_at = now(), claim = NULL, tries = 0, last_error = NULL, expires_at = NULL, stuck_at = NULL
WHERE id = $1 AND state IN ('creating', 'ready');
