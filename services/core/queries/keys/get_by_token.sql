-- $1 the tokens' hashes
SELECT id, tenant, role, description, token_sha256, created_at, revoked_at FROM keys
WHERE token_sha256 = ANY($1) AND revoked_at IS NULL;
