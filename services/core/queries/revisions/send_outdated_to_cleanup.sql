-- After an edit, sends to cleanup the pool's sandboxes that are outdated or too many, and outdated kept
-- ones if asked to. For each, it returns whether it was a kept one.
-- $1 environment, $2 actor, $3 the new generation, $4 the new pool size, $5 whether kept ones go too
UPDATE resources SET state = 'pending_cleanup', actor = $2, reason = 'its environment was changed',
    due_at = now(), claim = NULL, tries = 0, last_error = NULL, expires_at = NULL, stuck_at = NULL
WHERE indexed_by('resources_of_environment', id) AND environment_id = $1
    AND state <= 'idle' AND state <> 'leased' AND kind = 'sandbox'
    AND (lease_id IS NULL OR $5 AND state <> 'creating')
    AND (revision_id IN (SELECT id FROM revisions WHERE environment_id = $1 AND generation < $3)
        OR id = ANY(ARRAY(
            SELECT id FROM resources
            WHERE indexed_by('pooled_sandboxes', id) AND state IN ('creating', 'idle') AND kind = 'sandbox' AND lease_id IS NULL
                AND environment_id = $1
            ORDER BY id OFFSET $4::integer)))
RETURNING lease_id IS NOT NULL AS "was_kept!";
