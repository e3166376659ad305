-- Sends to cleanup the pool's sandboxes that were made with a worker's earlier defaults.
-- $1 environment, $2 the settings that they should have
UPDATE resources SET state = 'pending_cleanup', actor = 'system', reason = 'its provider''s defaults have changed',
    due_at = now(), claim = NULL, tries = 0, last_error = NULL, expires_at = NULL, stuck_at = NULL
WHERE id = ANY(ARRAY(
    SELECT id FROM resources
    WHERE indexed_by('pooled_sandboxes', id) AND environment_id = $1 AND state = 'idle' AND kind = 'sandbox'
        AND lease_id IS NULL AND likely(settings <> $2)
    FOR UPDATE SKIP LOCKED));
