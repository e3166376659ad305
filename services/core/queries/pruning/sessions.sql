-- $1 limit
DELETE FROM sessions WHERE token_sha256 = ANY(ARRAY(
    SELECT token_sha256 FROM sessions WHERE expires_at < now() LIMIT $1 FOR UPDATE SKIP LOCKED));
