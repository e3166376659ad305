-- $1 the id for a new secret, $2 tenant, $3 name, $4 sealed value, $5 whether to close it to callers
WITH secret AS (
    INSERT INTO secrets (id, tenant, name) VALUES ($1, $2, $3)
    ON CONFLICT (tenant, name) DO UPDATE SET version = secrets.version + 1, updated_at = now()
    RETURNING id, version
), closed AS (
    INSERT INTO secret_closures SELECT id, 'admin' FROM secret WHERE $5 ON CONFLICT DO NOTHING
)
INSERT INTO secret_versions (secret_id, version, sealed) SELECT id, version, $4 FROM secret;
