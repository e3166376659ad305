-- $1 tenant, $2 name, $3 whether it is closed to callers
WITH secret AS (
    SELECT id FROM secrets WHERE tenant = $1 AND name = $2 FOR NO KEY UPDATE
), opened AS (
    DELETE FROM secret_closures WHERE secret_id = (SELECT id FROM secret) AND cause = 'admin' AND NOT $3
)
INSERT INTO secret_closures SELECT id, 'admin' FROM secret WHERE $3 ON CONFLICT DO NOTHING;
