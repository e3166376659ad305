-- Sends the dead sandbox of an acquiring lease to cleanup, and returns its reuse key.
-- $1 id, $2 token, $3 lease, $4 why it is dead
WITH lease AS (SELECT FROM leases WHERE id = $3 AND state = 'acquiring' FOR UPDATE)
UPDATE resources SET state = 'pending_cleanup', actor = 'system', reason = 'it was replaced: ' || $4,
    due_at = now(), claim = NULL, tries = 0, last_error = NULL, expires_at = NULL, stuck_at = NULL
WHERE id = $1 AND claim = $2 AND EXISTS (SELECT FROM lease)
RETURNING reuse_key;
