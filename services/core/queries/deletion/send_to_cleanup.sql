-- Sends all that an environment holds to cleanup, once its leases have been ended.
-- $1 environment, $2 actor
UPDATE resources SET state = 'pending_cleanup', actor = $2, reason = 'its environment was deleted',
    due_at = now(), claim = NULL, tries = 0, last_error = NULL, expires_at = NULL, stuck_at = NULL
WHERE indexed_by('resources_of_environment', id) AND environment_id = $1
    AND state <= 'ready' AND state <> 'leased';
