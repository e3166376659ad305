-- $1 the tokens' hashes
SELECT s.token_sha256, k.id AS key_id, k.tenant, k.role, s.is_signed_in, s.expires_at
FROM sessions s JOIN keys k ON k.id = s.key_id
WHERE s.token_sha256 = ANY($1) AND s.expires_at > now() AND k.revoked_at IS NULL;
