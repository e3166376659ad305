-- Sends a row back to cleanup, because a create has answered after the row was given up.
-- If it now has two handles, it keeps neither: only a search by id finds both.
-- $1 id, $2 handle
UPDATE resources SET state = 'pending_cleanup', actor = 'system',
    reason = CASE state WHEN 'pending_cleanup' THEN reason ELSE 'a late create landed' END,
    handle = CASE WHEN handle IN ('', $2::text) THEN $2 ELSE '' END,
    due_at = now(), claim = NULL, tries = 0, last_error = NULL, expires_at = NULL, stuck_at = NULL
WHERE id = $1 AND state IN ('pending_cleanup', 'unconfirmed', 'destroyed');
