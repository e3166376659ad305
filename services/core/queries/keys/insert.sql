-- $1 id, $2 tenant, $3 role, $4 description, $5 the token's hash
INSERT INTO keys (id, tenant, role, description, token_sha256) VALUES ($1, $2, $3, $4, $5)
RETURNING id, tenant, role, description, token_sha256, created_at, revoked_at;
