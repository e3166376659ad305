-- $1 provider, $2 actor, $3 reason
UPDATE resources SET state = 'pending_cleanup', actor = $2, reason = $3,
    due_at = now(), claim = NULL, tries = 0, last_error = NULL, expires_at = NULL, stuck_at = NULL
WHERE indexed_by('pooled_sandboxes', id) AND state IN ('creating', 'idle') AND kind = 'sandbox' AND lease_id IS NULL
    AND provider = coalesce($1, provider);
