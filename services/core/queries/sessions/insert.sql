-- Adds a sign-in, and ends those of the key's sign-ins that are beyond the limit.
-- $1 the token's hash, $2 key, $3 TTL, $4 limit
WITH surplus AS (
    DELETE FROM sessions WHERE token_sha256 = ANY(ARRAY(
        SELECT token_sha256 FROM sessions WHERE key_id = $2 AND NOT is_signed_in ORDER BY expires_at DESC OFFSET $4::bigint - 1))
)
INSERT INTO sessions (token_sha256, key_id, expires_at) VALUES ($1, $2, now() + $3::interval) RETURNING expires_at;
