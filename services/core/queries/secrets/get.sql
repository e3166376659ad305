-- $1 tenant, $2 names
SELECT id AS "id!", tenant AS "tenant!", name AS "name!", version AS "version!",
    updated_at AS "updated_at!", closed_to_callers AS "closed_to_callers!", is_credential AS "is_credential!"
FROM secrets_with_access WHERE tenant = $1 AND name = ANY($2);
