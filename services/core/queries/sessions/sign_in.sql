-- Turns a sign-in into a session, once, and ends those of the key's sessions that are beyond the limit.
-- $1 the sign-in's hash, $2 the session's, $3 TTL, $4 limit
WITH begun AS (
    UPDATE sessions SET token_sha256 = $2, is_signed_in = true, expires_at = now() + $3::interval
    WHERE token_sha256 = $1 AND NOT is_signed_in AND expires_at > now()
    RETURNING key_id, expires_at
), surplus AS (
    DELETE FROM sessions WHERE token_sha256 = ANY(ARRAY(
        SELECT token_sha256 FROM sessions WHERE key_id = (SELECT key_id FROM begun) AND is_signed_in
        ORDER BY expires_at DESC OFFSET $4::bigint - 1))
), logged AS (
    INSERT INTO new_events (type, actor, tenant, subject)
    SELECT 'session_started', 'key:' || id, tenant, id::text FROM keys WHERE id = (SELECT key_id FROM begun)
)
SELECT expires_at FROM begun;
