-- A page of secrets, newest first.
-- $1 after id, $2 limit, $3 tenant
SELECT id AS "id!", tenant AS "tenant!", name AS "name!", version AS "version!",
    updated_at AS "updated_at!", closed_to_callers AS "closed_to_callers!", is_credential AS "is_credential!"
FROM secrets_with_access
WHERE id = ANY(CASE
    WHEN $3::text IS NULL THEN ARRAY(
        SELECT id FROM secrets WHERE id < coalesce($1::uuid, 'ffffffff-ffff-ffff-ffff-ffffffffffff')
        ORDER BY id DESC LIMIT (SELECT $2::bigint))
    ELSE ARRAY(
        SELECT id FROM secrets WHERE tenant = $3 AND ($1 IS NULL OR id < $1)
        ORDER BY id DESC LIMIT (SELECT $2))
END)
ORDER BY id DESC;
