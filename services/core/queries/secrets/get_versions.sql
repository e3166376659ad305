-- The newest version of each secret, and those of its versions that are pinned.
-- $1 tenant, $2 names, $3 pinned versions
SELECT v.id, s.name, v.version = s.version AS "is_newest!", v.sealed
FROM secrets s JOIN secret_versions v ON v.secret_id = s.id
WHERE s.tenant = $1 AND s.name = ANY($2) AND (v.version = s.version OR v.id = ANY($3));
