-- It reads and rewrites no row of `leases` or `resources`. Usage counts from the moment that it commits.

-- Prices ----------------------------------------------------------------------------------------

ALTER TABLE revisions
    ADD price_per_hour float8 NOT NULL DEFAULT 0,
    ADD price_per_cpu_hour float8 NOT NULL DEFAULT 0,
    ADD price_per_gib_hour float8 NOT NULL DEFAULT 0;

-- Each environment's rows cover all time, without overlap. They outlive its revisions.
CREATE TABLE prices (
    environment_id uuid,
    since timestamptz NOT NULL DEFAULT '-infinity',
    until timestamptz DEFAULT 'infinity',
    per_hour float8 NOT NULL DEFAULT 0,
    per_cpu_hour float8 NOT NULL DEFAULT 0,
    per_gib_hour float8 NOT NULL DEFAULT 0,
    PRIMARY KEY (environment_id, until)
);
-- The nil id stands for no environment, as of an orphan.
INSERT INTO prices (environment_id) SELECT id FROM environments UNION ALL SELECT '00000000-0000-0000-0000-000000000000';

CREATE FUNCTION record_prices() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    changed_at timestamptz := '-infinity';
BEGIN
    IF EXISTS (SELECT FROM prices WHERE environment_id = NEW.environment_id AND until = 'infinity'
        AND (per_hour, per_cpu_hour, per_gib_hour) = (NEW.price_per_hour, NEW.price_per_cpu_hour, NEW.price_per_gib_hour))
    THEN
        RETURN NULL;
    ELSIF EXISTS (SELECT FROM prices WHERE environment_id = NEW.environment_id) THEN
        -- So that no time after the change is added up at the old price.
        PERFORM pg_advisory_xact_lock(hashtextextended('usage', 0));
        UPDATE prices SET until = greatest(clock_timestamp(), since + interval '1 microsecond')
        WHERE environment_id = NEW.environment_id AND until = 'infinity' RETURNING until INTO changed_at;
    END IF;
    INSERT INTO prices VALUES (NEW.environment_id, changed_at, 'infinity',
        NEW.price_per_hour, NEW.price_per_cpu_hour, NEW.price_per_gib_hour);
    RETURN NULL;
END $$;
CREATE TRIGGER record_prices AFTER INSERT ON revisions FOR EACH ROW EXECUTE FUNCTION record_prices();

-- Usage -----------------------------------------------------------------------------------------
--
-- A *span* is a stretch of one sandbox's life in one phase. Each moment of that life is in exactly one place:
-- the open span that began at its row's `metered_at`, a row of `new_usage`, or `usage_totals`.

CREATE TYPE usage_phase AS ENUM ('leased', 'idle', 'owed');

CREATE FUNCTION usage_phase(state resource_state, lease_id uuid) RETURNS usage_phase LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN state >= 'pending_cleanup' THEN 'owed'::usage_phase
        WHEN state <= 'leased' AND lease_id IS NOT NULL THEN 'leased'
        ELSE 'idle'
    END
$$;

-- A sandbox that is kept stopped reserves no CPU and no memory.
CREATE FUNCTION reserved_cpu(state resource_state, kept keep_mode, cores text) RETURNS float8 LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN state = 'idle' AND kept = 'stopped' THEN 0 ELSE coalesce(cores::float8, 0) END
$$;

-- `size` is as the core writes it, such as 512MiB or 1000B.
CREATE FUNCTION reserved_gib(state resource_state, kept keep_mode, size text) RETURNS float8 LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN state = 'idle' AND kept = 'stopped' THEN 0
        ELSE coalesce(rtrim(size, 'KMGTiB')::float8 * 1024::float8 ^ (strpos('KMGT', left(right(size, 3), 1)) - 3), 0) END
$$;

-- A *dimension* is what a total is kept by, beyond the tenant and the environment: nothing, `holder` or `label:KEY`.
CREATE FUNCTION usage_name(dimension text, holder text, labels jsonb) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE dimension WHEN '' THEN '' WHEN 'holder' THEN holder ELSE labels->>substr(dimension, 7) END
$$;

-- Spans that have ended, written in the transaction of the change that ends them.
CREATE TABLE new_usage (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    sandbox_id uuid NOT NULL,
    -- Both are empty for a former orphan.
    tenant text NOT NULL,
    environment text NOT NULL,
    environment_id uuid NOT NULL,
    -- Those of its current or last lease.
    holder text,
    labels jsonb,
    phase usage_phase NOT NULL,
    cpu float8 NOT NULL,
    gib float8 NOT NULL,
    began_at timestamptz NOT NULL,
    ended_at timestamptz NOT NULL
) WITH (vacuum_truncate = false); -- which would lock out every transition

-- Never pruned. A bucket is an hour without a dimension, and a day in UTC with one.
CREATE TABLE usage_totals (
    dimension text COLLATE "C",
    tenant text COLLATE "C",
    bucket timestamptz,
    environment text COLLATE "C",
    name text COLLATE "C",
    phase usage_phase,
    seconds float8 NOT NULL,
    cpu_seconds float8 NOT NULL,
    gib_seconds float8 NOT NULL,
    cost float8 NOT NULL,
    PRIMARY KEY (dimension, tenant, bucket, environment, name, phase)
) WITH (fillfactor = 90);

-- The spans that went into the totals, for a period that begins or ends within a bucket.
CREATE TABLE usage_spans (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    sandbox_id uuid NOT NULL,
    tenant text NOT NULL,
    environment text NOT NULL,
    holder text,
    labels jsonb,
    phase usage_phase NOT NULL,
    cpu float8 NOT NULL,
    gib float8 NOT NULL,
    cost_per_hour float8 NOT NULL,
    during tstzrange NOT NULL
);
CREATE INDEX usage_spans_by_time ON usage_spans USING gist (during) WHERE indexed_by('usage_spans_by_time', id);

-- No span that ended later than this has been pruned.
CREATE TABLE usage_horizon (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    pruned_until timestamptz NOT NULL DEFAULT 'epoch'
);
INSERT INTO usage_horizon DEFAULT VALUES;

-- Budgets ---------------------------------------------------------------------------------------

CREATE TYPE budget_period AS ENUM ('day', 'month');
CREATE TYPE budget_state AS ENUM ('within', 'near', 'reached');

CREATE TABLE budgets (
    tenant text REFERENCES tenants,
    -- Empty for the tenant's own.
    environment text,
    period budget_period,
    amount float8 NOT NULL CHECK (amount > 0),
    -- From the start of the period that `counted_at` is in.
    spent float8 NOT NULL DEFAULT 0,
    counted_at timestamptz NOT NULL DEFAULT 'epoch',
    due_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant, environment, period)
);

CREATE VIEW current_budgets AS
SELECT tenant, environment, period, amount, current.spent,
    (began + ('1 ' || period)::interval) AT TIME ZONE 'UTC' AS ends_at,
    CASE WHEN current.spent >= amount THEN 'reached' WHEN current.spent >= 0.8 * amount THEN 'near' ELSE 'within' END::budget_state AS state
FROM budgets b, date_trunc(period::text, now() AT TIME ZONE 'UTC') began,
    LATERAL (SELECT CASE WHEN counted_at >= began AT TIME ZONE 'UTC' THEN b.spent ELSE 0 END AS spent) current;

CREATE FUNCTION is_over_budget(of_tenant text, of_environment text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM current_budgets
        WHERE tenant = of_tenant AND environment IN ('', of_environment) AND state = 'reached');
END $$;

-- One event for each threshold that a new count, or a lower amount, crosses.
CREATE FUNCTION record_budget_events() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    began timestamptz := date_trunc(NEW.period::text, now(), 'UTC');
BEGIN
    INSERT INTO new_events (type, actor, reason, tenant, environment, subject)
    SELECT type, 'system', format('%s of %s is spent', round(NEW.spent::numeric, 6)::float8, NEW.amount),
        NEW.tenant, nullif(NEW.environment, ''), NEW.period
    FROM (VALUES ('budget_near', 0.8), ('budget_reached', 1)) threshold (type, share)
    WHERE NEW.counted_at >= began AND NEW.spent >= share * NEW.amount
        AND NOT (OLD.counted_at >= began AND OLD.spent >= share * OLD.amount);
    RETURN NULL;
END $$;
CREATE TRIGGER record_update AFTER UPDATE OF spent, amount ON budgets FOR EACH ROW EXECUTE FUNCTION record_budget_events();

CREATE FUNCTION delete_budgets() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM budgets WHERE (tenant, environment) = (NEW.tenant, NEW.name);
    RETURN NULL;
END $$;
CREATE TRIGGER delete_budgets AFTER UPDATE OF state ON environments FOR EACH ROW
    WHEN (NEW.state = 'deleted') EXECUTE FUNCTION delete_budgets();

-- Metering --------------------------------------------------------------------------------------

-- When its open span began.
ALTER TABLE resources ADD metered_at timestamptz NOT NULL DEFAULT now();

CREATE FUNCTION end_usage_span() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    -- A transaction that began earlier can come later.
    NEW.metered_at := greatest(now(), OLD.metered_at);
    -- A sandbox that was thought gone, and turns out to exist, was owed all along.
    IF OLD.state <> 'abandoned' AND NEW.metered_at > OLD.metered_at THEN
        INSERT INTO new_usage (sandbox_id, tenant, environment, environment_id, holder, labels, phase, cpu, gib, began_at, ended_at)
        SELECT OLD.id, coalesce(OLD.tenant, ''), coalesce(OLD.environment, ''),
            coalesce(OLD.environment_id, '00000000-0000-0000-0000-000000000000'), holder, labels,
            usage_phase(OLD.state, OLD.lease_id), reserved_cpu(OLD.state, OLD.keep_mode, OLD.settings->>'cpu'),
            reserved_gib(OLD.state, OLD.keep_mode, OLD.settings->>'memory'), OLD.metered_at, NEW.metered_at
        FROM (SELECT) one LEFT JOIN leases ON id = OLD.lease_id;
    END IF;
    RETURN NEW;
END $$;
-- Every change of state, but for the two that leave a sandbox in its phase or gone.
CREATE TRIGGER end_usage_span BEFORE UPDATE OF state ON resources FOR EACH ROW
    WHEN (NEW.state <> OLD.state AND NEW.kind = 'sandbox' AND (OLD.state, NEW.state) <> ('creating', 'leased')
        AND (OLD.state, NEW.state) <> ('unconfirmed', 'destroyed'))
    EXECUTE FUNCTION end_usage_span();
