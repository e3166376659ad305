-- The values that are sealed under another key.
-- $1 fingerprint, $2 limit
SELECT v.id, s.tenant, s.name, v.sealed FROM secret_versions v JOIN secrets s ON s.id = v.secret_id
WHERE substring(v.sealed FOR 8) <> $1 ORDER BY v.id LIMIT $2 FOR UPDATE OF v;
