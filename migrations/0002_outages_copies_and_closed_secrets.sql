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
CREATE FUNCTION database_identity() RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    database oid := (SELECT oid FROM pg_database WHERE datname = current_database());
BEGIN
    -- Some hosts keep the cluster's identifier from their customers.
    IF NOT has_function_privilege('pg_control_system()', 'EXECUTE') THEN
        RETURN '/' || database;
    END IF;
    RETURN (SELECT system_identifier FROM pg_control_system()) || '/' || database;
END $$;

-- The database whose ledger this is. In any other, nothing expires and no provider is called.
ALTER TABLE deployment ADD identity text;
UPDATE deployment SET identity = database_identity();
ALTER TABLE deployment ALTER identity SET NOT NULL;

-- Secrets ---------------------------------------------------------------------------------------

ALTER TABLE secrets
    ADD closed_to_callers boolean NOT NULL DEFAULT false,
    -- It stays set, since a credential outlives the revision that named it.
    ADD is_credential boolean NOT NULL DEFAULT false;

CREATE FUNCTION mark_credentials() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE secrets SET is_credential = true
    WHERE tenant = (SELECT tenant FROM environments WHERE id = NEW.environment_id)
        AND name IN (SELECT value FROM jsonb_each_text(NEW.secrets)) AND NOT is_credential;
    RETURN NULL;
END $$;
CREATE TRIGGER mark_credentials AFTER INSERT ON revisions
    FOR EACH ROW EXECUTE FUNCTION mark_credentials();

UPDATE secrets SET is_credential = true WHERE (tenant, name) IN (
    SELECT e.tenant, named.value
    FROM revisions v JOIN environments e ON e.id = v.environment_id, jsonb_each_text(v.secrets) named
);

-- Last, so that renewals wait for its lock only until the commit ---------------------------------

-- No statement can expire a lease within its grace, not even one that knows nothing of `outages`.
CREATE FUNCTION check_expiry() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE WHEN graced_expiry(OLD) = OLD.expires_at THEN NEW END;
END $$;
CREATE TRIGGER check_expiry BEFORE UPDATE ON leases FOR EACH ROW
    WHEN (NEW.end_reason = 'expired' AND OLD.end_reason IS NULL) EXECUTE FUNCTION check_expiry();
