-- Deletes the DELETING environments that hold nothing any more.
-- $1 only this environment, $2 actor
WITH deleted AS (
    UPDATE environments e SET state = 'deleted', deleted_at = now()
    WHERE e.state = 'deleting' AND ($1::uuid IS NULL OR e.id = $1) AND (
        SELECT true FROM resources
        WHERE indexed_by('resources_of_environment', id) AND environment_id = e.id AND state <= 'pending_cleanup'
        LIMIT 1
    ) IS NULL
    RETURNING tenant, name
)
INSERT INTO new_events (type, actor, tenant, environment)
SELECT 'environment_deleted', $2, tenant, name FROM deleted;
