-- Records an orphan, unless the ledger has it by now. Only the first sighting writes an event.
-- $1 id, $2 kind, $3 revision, $4 handle, $5 provider
WITH noted AS (
    INSERT INTO orphans (id, kind, revision_id, handle)
    SELECT $1::uuid, $2::resource_kind, $3::uuid, $4::text WHERE NOT EXISTS (SELECT FROM resources WHERE id = $1)
    ON CONFLICT (id) DO UPDATE SET revision_id = $3, handle = $4
    RETURNING first_seen_at
)
INSERT INTO new_events (type, actor, reason, resource_id, subject)
SELECT 'orphan_found', 'system', 'the ledger has no such ' || $2::text, $1, $5
FROM noted WHERE first_seen_at = now();
