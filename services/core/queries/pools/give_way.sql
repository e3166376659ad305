-- Sends one pooled sandbox to cleanup, to make room under a quota.
-- $1 environments, $2 actor
UPDATE resources SET state = 'pending_cleanup', actor = $2, reason = 'an acquire needs its place under the quota',
    due_at = now(), claim = NULL, tries = 0, last_error = NULL, expires_at = NULL, stuck_at = NULL
WHERE id = (
    SELECT pooled.id FROM unnest($1::uuid[]) pool, LATERAL (
        SELECT id FROM resources
        WHERE indexed_by('pooled_sandboxes', id) AND state IN ('creating', 'idle') AND kind = 'sandbox'
            AND lease_id IS NULL AND environment_id = pool
        ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED) pooled
    LIMIT 1)
RETURNING id, provider, account_id, tries;
