-- Only the first revocation writes an event.
-- $1 id, $2 actor
WITH revoked AS (
    UPDATE keys SET revoked_at = coalesce(revoked_at, now()) WHERE id = $1 RETURNING *
), logged AS (
    INSERT INTO new_events (type, actor, tenant, subject)
    SELECT 'key_revoked', $2, tenant, id::text FROM revoked WHERE revoked_at = now()
)
SELECT id, tenant, role, description, token_sha256, created_at, revoked_at FROM revoked;
