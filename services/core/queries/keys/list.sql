-- A page of keys, newest first.
-- $1 after id, $2 limit, $3 tenant
SELECT id, tenant, role, description, token_sha256, created_at, revoked_at FROM keys
WHERE id = ANY(CASE
    WHEN $3::text IS NULL THEN ARRAY(
        SELECT id FROM keys WHERE id < coalesce($1::uuid, 'ffffffff-ffff-ffff-ffff-ffffffffffff')
        ORDER BY id DESC LIMIT (SELECT $2::bigint))
    ELSE ARRAY(
        SELECT id FROM keys WHERE indexed_by('keys_of_tenant', id) AND tenant = $3
            AND id < coalesce($1, 'ffffffff-ffff-ffff-ffff-ffffffffffff')
        ORDER BY id DESC LIMIT (SELECT $2))
END)
ORDER BY id DESC;
