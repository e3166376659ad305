-- It reads and rewrites no row of `leases` or `resources`, so it is as quick on a large database as
-- on an empty one. Replicas of the previous release can run beside it.

-- Outages ---------------------------------------------------------------------------------------

-- The gaps in which no replica could take a renewal.
CREATE TABLE outages (
    began_at timestamptz PRIMARY KEY,
    ended_at timestamptz NOT NULL
);

-- When a lease really expires. One that was live when an outage began has a TTL from its end.
CREATE FUNCTION graced_expiry(lease leases) RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT greatest(lease.expires_at, (
        SELECT least(ended_at + lease.ttl, lease.max_expires_at) FROM (
            SELECT ended_at FROM outages WHERE began_at < lease.expires_at ORDER BY began_at DESC LIMIT 1
        ) last WHERE ended_at > lease.created_at
    ))
$$;

-- Copies ----------------------------------------------------------------------------------------

-- Which database this is. A standby and a promoted one have their primary's; a restored dump does not.
CREATE FUNCTION database_identity() RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    cluster text;
BEGIN
    -- Some hosts keep the cluster's identifier from their customers.
    IF has_function_privilege('pg_control_system()', 'EXECUTE') THEN
        cluster := (SELECT system_identifier FROM pg_control_system());
    END IF;
    RETURN jsonb_build_object('cluster', cluster, 'table', 'deployment'::regclass::oid,
        'database', (SELECT oid FROM pg_database WHERE datname = current_database()));
END $$;

-- Without both clusters' identifiers, a table's OID is the next best sign: a restore makes it anew.
CREATE FUNCTION is_another_database(recorded jsonb) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    this jsonb := database_identity();
BEGIN
    RETURN recorded->>'database' <> this->>'database'
        OR coalesce(recorded->>'cluster' <> this->>'cluster', recorded->>'table' <> this->>'table');
END $$;

-- The database whose ledger this is. In any other, nothing expires and no provider is called.
ALTER TABLE deployment ADD identity jsonb;
UPDATE deployment SET identity = database_identity();
ALTER TABLE deployment ALTER identity SET NOT NULL;

-- Secrets ---------------------------------------------------------------------------------------

-- Why callers may not use a secret. New columns in `secrets` would fail the previous release's
-- prepared statements.
CREATE TABLE secret_closures (
    secret_id uuid NOT NULL REFERENCES secrets ON DELETE CASCADE,
    -- A credential stays closed, since it outlives the revision that named it.
    cause text NOT NULL CHECK (cause IN ('admin', 'credential')),
    PRIMARY KEY (secret_id, cause)
);

CREATE VIEW secrets_with_access AS SELECT s.*,
    EXISTS (SELECT FROM secret_closures WHERE secret_id = s.id AND cause = 'admin') AS closed_to_callers,
    EXISTS (SELECT FROM secret_closures WHERE secret_id = s.id AND cause = 'credential') AS is_credential
FROM secrets s;

CREATE FUNCTION mark_credentials() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO secret_closures SELECT id, 'credential' FROM secrets
    WHERE tenant = (SELECT tenant FROM environments WHERE id = NEW.environment_id)
        AND name IN (SELECT value FROM jsonb_each_text(NEW.secrets))
    ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;
CREATE TRIGGER mark_credentials AFTER INSERT ON revisions
    FOR EACH ROW EXECUTE FUNCTION mark_credentials();

INSERT INTO secret_closures SELECT id, 'credential' FROM secrets WHERE (tenant, name) IN (
    SELECT e.tenant, named.value
    FROM revisions v JOIN environments e ON e.id = v.environment_id, jsonb_each_text(v.secrets) named
);

-- Last, so that renewals wait for its lock only until the commit ---------------------------------

-- No statement can expire a lease within its grace, not even one that knows nothing of `outages`.
CREATE FUNCTION check_expiry() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE WHEN graced_expiry(OLD) <= greatest(OLD.expires_at, now()) THEN NEW END;
END $$;
CREATE TRIGGER check_expiry BEFORE UPDATE ON leases FOR EACH ROW
    WHEN (NEW.end_reason = 'expired' AND OLD.end_reason IS NULL) EXECUTE FUNCTION check_expiry();
