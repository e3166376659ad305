-- It reads and rewrites no row of `leases` or `resources`. Replicas of the previous release can run beside it.

-- Counts ----------------------------------------------------------------------------------------
--
-- How many rows of the ledger are in each state but `destroyed`, so that a quota need not read them.
-- A former orphan has an empty tenant, and the nil id for its environment.

CREATE TABLE resource_counts (
    tenant text,
    environment_id uuid,
    provider text,
    kind resource_kind,
    state resource_state,
    count bigint NOT NULL,
    PRIMARY KEY (tenant, environment_id, provider, kind, state)
) WITH (fillfactor = 70);

-- What is still to be added to those. A transition writes only here, so that it waits for no other.
CREATE TABLE new_counts (LIKE resource_counts) WITH (vacuum_truncate = false);
CREATE INDEX new_counts_of_tenant ON new_counts (tenant) WHERE indexed_by('new_counts_of_tenant', count);

-- Sum its `count`. It reads the ledger itself only until `recount_resources` has run.
CREATE VIEW counted_resources AS
SELECT tenant, environment_id, provider, kind, state, 1::bigint AS count FROM resources WHERE state <> 'destroyed';

-- Makes the counts right, while the ledger changes. One snapshot sees a transition with its count, or neither.
CREATE FUNCTION recount_resources() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- Two at once would each add the same difference.
    PERFORM pg_advisory_xact_lock(hashtextextended('counts', 0));
    INSERT INTO new_counts
    SELECT tenant, environment_id, provider, kind, state, sum(count) FROM (
        SELECT coalesce(tenant, ''), coalesce(environment_id, '00000000-0000-0000-0000-000000000000'), provider, kind, state, 1
        FROM resources WHERE state <> 'destroyed'
        UNION ALL SELECT tenant, environment_id, provider, kind, state, -count FROM resource_counts
        UNION ALL SELECT tenant, environment_id, provider, kind, state, -count FROM new_counts
    ) difference (tenant, environment_id, provider, kind, state, count)
    GROUP BY 1, 2, 3, 4, 5;
    CREATE OR REPLACE VIEW counted_resources AS
    SELECT * FROM resource_counts UNION ALL SELECT * FROM new_counts WHERE indexed_by('new_counts_of_tenant', count);
END $$;

-- Placement -------------------------------------------------------------------------------------

-- The versions that a new sandbox pins of a revision's `secrets`. It is volatile, and so sees a version that
-- was added while its statement waited for a lock.
CREATE FUNCTION newest_secret_versions(of_tenant text, named jsonb) RETURNS bigint[] LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    IF named = '{}' THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(
        SELECT newest.id FROM secrets s JOIN secret_versions newest ON (newest.secret_id, newest.version) = (s.id, s.version)
        WHERE s.tenant = of_tenant AND s.name = ANY(ARRAY(SELECT value FROM jsonb_each_text(named))));
END $$;

-- Claims ----------------------------------------------------------------------------------------

-- Whether something is being made from a row. It is volatile, and so sees what has committed since
-- its statement began: call it once the row is locked.
CREATE FUNCTION has_dependent(source uuid) RETURNS boolean LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    RETURN (SELECT true FROM resources
        WHERE indexed_by('dependent_resources', id) AND source_id = source AND state = 'creating' LIMIT 1) IS NOT NULL;
END $$;

-- Transitions -----------------------------------------------------------------------------------
--
-- A trigger for each row checks a transition. One for each statement writes the events, the counts and the usage.

CREATE OR REPLACE FUNCTION check_resource_update() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.version := OLD.version + 1;
    IF NEW.state <> OLD.state THEN
        IF NEW.state <> ALL (CASE OLD.state
            WHEN 'creating'        THEN '{leased, idle, ready, pending_cleanup}'::resource_state[]
            WHEN 'leased'          THEN '{parking, idle, pending_cleanup}'
            WHEN 'parking'         THEN '{idle, pending_cleanup}'
            WHEN 'idle'            THEN '{leased, pending_cleanup}'
            WHEN 'pending_cleanup' THEN '{destroyed, unconfirmed, abandoned}'
            WHEN 'unconfirmed'     THEN '{destroyed, pending_cleanup}'
            ELSE '{pending_cleanup}'
        END) THEN
            RAISE '% % cannot go from % to %', OLD.kind, OLD.id, OLD.state, NEW.state;
        END IF;
        NEW.state_changed_at := now();
        -- Each ends a span of usage, but for the two that leave a sandbox in its phase or gone.
        IF NEW.kind = 'sandbox' AND (OLD.state, NEW.state) NOT IN (('creating', 'leased'), ('unconfirmed', 'destroyed')) THEN
            -- A transaction that began earlier can come later.
            NEW.metered_at := greatest(now(), OLD.metered_at);
        END IF;
    END IF;
    RETURN NEW;
END $$;

CREATE FUNCTION record_new_resources() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    WITH logged AS (
        INSERT INTO new_events (type, actor, reason, tenant, environment, lease_id, resource_id, subject)
        SELECT kind::text || '_' || state::text, actor, reason, tenant, environment, lease_id, id, provider FROM new_rows
    )
    INSERT INTO new_counts
    SELECT coalesce(tenant, ''), coalesce(environment_id, '00000000-0000-0000-0000-000000000000'), provider, kind, state, count(*)
    FROM new_rows WHERE state <> 'destroyed' GROUP BY 1, 2, 3, 4, 5;
    RETURN NULL;
END $$;

CREATE FUNCTION record_transitions() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    -- Most claims end here.
    IF NOT EXISTS (SELECT FROM new_rows WHERE state_changed_at = now()) THEN
        RETURN NULL;
    END IF;
    WITH changed AS MATERIALIZED (
        SELECT n.id, n.kind, n.state, n.actor, n.reason, n.tenant, n.environment, n.lease_id, n.provider, n.metered_at,
            coalesce(n.environment_id, '00000000-0000-0000-0000-000000000000') AS environment_id, o.state AS old_state,
            o.lease_id AS old_lease_id, o.keep_mode AS old_keep_mode, o.settings AS old_settings, o.metered_at AS old_metered_at
        -- The plan is made for the first call's rows, and kept. A full join cannot be a nested loop.
        FROM old_rows o FULL JOIN new_rows n USING (id) WHERE n.state IS DISTINCT FROM o.state
    ), logged AS (
        INSERT INTO new_events (type, actor, reason, tenant, environment, lease_id, resource_id, subject)
        SELECT kind::text || '_' || state::text, actor, reason, tenant, environment, lease_id, id, provider FROM changed
    ), counted AS (
        INSERT INTO new_counts
        SELECT coalesce(tenant, ''), environment_id, provider, kind, move.state, sum(move.count)
        FROM changed, LATERAL (VALUES (old_state, -1), (changed.state, 1)) move (state, count)
        WHERE move.state <> 'destroyed' GROUP BY 1, 2, 3, 4, 5
    )
    INSERT INTO new_usage (sandbox_id, tenant, environment, environment_id, holder, labels, phase, cpu, gib, began_at, ended_at)
    SELECT id, coalesce(tenant, ''), coalesce(environment, ''), environment_id, holder, labels,
        usage_phase(old_state, old_lease_id), reserved_cpu(old_state, old_keep_mode, old_settings->>'cpu'),
        reserved_gib(old_state, old_keep_mode, old_settings->>'memory'), old_metered_at, metered_at
    FROM changed LEFT JOIN LATERAL (SELECT holder, labels FROM leases WHERE id = old_lease_id OFFSET 0) lease ON true
    -- A sandbox that was thought gone, and turns out to exist, was owed all along.
    WHERE old_state <> 'abandoned' AND metered_at > old_metered_at;
    RETURN NULL;
END $$;

CREATE FUNCTION record_stuck_cleanup() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO new_events (type, actor, reason, tenant, environment, lease_id, resource_id, subject)
    VALUES ('cleanup_stuck', 'system', coalesce(NEW.last_error, 'no attempt has finished'),
        NEW.tenant, NEW.environment, NEW.lease_id, NEW.id, NEW.provider);
    RETURN NULL;
END $$;

DROP FUNCTION record_resource_event, end_usage_span CASCADE;
CREATE TRIGGER record_inserts AFTER INSERT ON resources REFERENCING NEW TABLE AS new_rows
    FOR EACH STATEMENT EXECUTE FUNCTION record_new_resources();
CREATE TRIGGER record_transitions AFTER UPDATE ON resources REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows
    FOR EACH STATEMENT EXECUTE FUNCTION record_transitions();
CREATE TRIGGER record_stuck AFTER UPDATE OF stuck_at ON resources FOR EACH ROW
    WHEN (OLD.stuck_at IS NULL AND NEW.stuck_at IS NOT NULL) EXECUTE FUNCTION record_stuck_cleanup();

-- Expiry ----------------------------------------------------------------------------------------

-- When expiry next looks at a lease, which is never after its `expires_at`. A renewal leaves this alone,
-- and so writes to no index. The free space keeps the row's new version on its page.
ALTER TABLE leases ADD expiry_check_at timestamptz NOT NULL DEFAULT '-infinity', SET (fillfactor = 90);

CREATE FUNCTION advance_expiry_check() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.expiry_check_at := NEW.expires_at;
    RETURN NEW;
END $$;
CREATE TRIGGER advance_expiry_check BEFORE UPDATE OF expires_at ON leases FOR EACH ROW
    WHEN (NEW.expires_at < NEW.expiry_check_at) EXECUTE FUNCTION advance_expiry_check();

-- These go before any other steps, which may take minutes.
DELETE FROM migration_steps WHERE subject = 'expiring_leases';
INSERT INTO migration_steps (position, subject, statement) OVERRIDING SYSTEM VALUE VALUES
    (-3, 'expiry_checks', $$CREATE INDEX CONCURRENTLY IF NOT EXISTS expiry_checks ON leases (expiry_check_at)
        WHERE state <> 'ended' AND indexed_by('expiry_checks', id)$$),
    (-2, 'resource_counts', 'SELECT recount_resources()'),
    (-1, 'expiring_leases', 'DROP INDEX CONCURRENTLY IF EXISTS expiring_leases');

-- An empty ledger takes them at once.
DO $$
DECLARE
    step text;
BEGIN
    IF NOT EXISTS (SELECT FROM resources) THEN
        FOR step IN SELECT statement FROM migration_steps WHERE position < 0 ORDER BY position LOOP
            EXECUTE replace(step, ' CONCURRENTLY', '');
        END LOOP;
        DELETE FROM migration_steps WHERE position < 0;
    END IF;
END $$;
