-- Leasehold's whole state. A released migration is never edited: add a new one.
--
-- Transactions lock rows in this order: environment, tenant, lease, resource.

CREATE TABLE deployment (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    -- Marks everything that this deployment makes at a provider.
    id uuid NOT NULL DEFAULT gen_random_uuid(),
    -- When a replica last reached the database. A gap in it is an outage.
    heartbeat_at timestamptz NOT NULL DEFAULT now()
);
INSERT INTO deployment DEFAULT VALUES;

-- Access ----------------------------------------------------------------------------------------

CREATE TABLE tenants (
    name text PRIMARY KEY,
    max_sandboxes integer CHECK (max_sandboxes > 0)
);
INSERT INTO tenants (name) VALUES ('default');

CREATE TYPE key_role AS ENUM ('caller', 'admin', 'operator');

CREATE TABLE keys (
    id uuid PRIMARY KEY,
    tenant text REFERENCES tenants,
    role key_role NOT NULL,
    token_sha256 bytea NOT NULL UNIQUE,
    description text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    revoked_at timestamptz,
    CONSTRAINT only_operators_lack_a_tenant CHECK ((tenant IS NULL) = (role = 'operator'))
);

-- A `sealed` value is the encryption key's 8-byte id, a 24-byte nonce, and the
-- XChaCha20-Poly1305 ciphertext.

CREATE TABLE secrets (
    id uuid PRIMARY KEY,
    tenant text NOT NULL REFERENCES tenants,
    name text NOT NULL,
    version integer NOT NULL DEFAULT 1,
    updated_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (tenant, name)
);

CREATE TABLE secret_versions (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    secret_id uuid NOT NULL REFERENCES secrets ON DELETE CASCADE,
    version integer NOT NULL,
    sealed bytea NOT NULL,
    UNIQUE (secret_id, version)
);

-- Recipes ---------------------------------------------------------------------------------------

-- Other tables name a provider without a foreign key, since finished rows outlive it.
CREATE TABLE providers (
    name text PRIMARY KEY,
    endpoints text[] NOT NULL CHECK (cardinality(endpoints) > 0),
    sealed_token bytea,
    -- Certificates are in PEM. Without a CA, the system's are trusted.
    ca_cert text,
    client_cert text,
    sealed_client_key bytea,
    allow_plaintext boolean NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now(),
    CHECK ((client_cert IS NULL) = (sealed_client_key IS NULL))
);

CREATE TABLE accounts (
    id uuid PRIMARY KEY,
    provider text NOT NULL,
    -- NULL if the worker cannot know it. Each such config is then an account of its own.
    name text,
    -- NULL once the account has left the inventory's round.
    inventory_due_at timestamptz,
    inventory_error text,
    UNIQUE (provider, name)
);

CREATE TYPE environment_state AS ENUM ('active', 'deleting', 'deleted');

CREATE TABLE environments (
    id uuid PRIMARY KEY,
    tenant text NOT NULL REFERENCES tenants,
    name text NOT NULL,
    state environment_state NOT NULL DEFAULT 'active',
    revision_id uuid NOT NULL,
    -- The warm pool is refilled from this time on. It backs off while creates fail.
    pool_due_at timestamptz NOT NULL DEFAULT now(),
    pool_failures integer NOT NULL DEFAULT 0,
    created_at timestamptz NOT NULL DEFAULT now(),
    deleted_at timestamptz,
    CHECK ((deleted_at IS NOT NULL) = (state = 'deleted'))
);
CREATE UNIQUE INDEX environment_name ON environments (tenant, name) WHERE state <> 'deleted';
CREATE INDEX environments_by_tenant ON environments (tenant);

-- Never updated.
CREATE TABLE revisions (
    id uuid PRIMARY KEY,
    environment_id uuid NOT NULL REFERENCES environments ON DELETE CASCADE,
    number integer NOT NULL,
    -- Equal in two revisions of an environment exactly when their sandboxes are interchangeable.
    generation integer NOT NULL,
    provider text NOT NULL,
    account_id uuid NOT NULL REFERENCES accounts,
    config jsonb NOT NULL,
    -- Both map a name to the name of a secret.
    secrets jsonb NOT NULL,
    secret_env jsonb NOT NULL,
    -- The secret_versions with which the worker found the account.
    pinned_secrets bigint[] NOT NULL,
    withheld_capabilities text[] NOT NULL,
    keep_alive_interval interval NOT NULL,
    default_ttl interval NOT NULL,
    max_ttl interval NOT NULL CHECK (max_ttl >= default_ttl),
    keep_duration interval NOT NULL,
    max_sandboxes integer CHECK (max_sandboxes > 0),
    warm_pool_size integer NOT NULL CHECK (warm_pool_size >= 0),
    template_id uuid,
    protected boolean NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (environment_id, number)
);
CREATE INDEX revisions_by_account ON revisions (account_id, id);
ALTER TABLE environments
    ADD FOREIGN KEY (revision_id) REFERENCES revisions DEFERRABLE INITIALLY DEFERRED;

-- The ledger ------------------------------------------------------------------------------------

CREATE TYPE resource_kind AS ENUM ('sandbox', 'template');
CREATE TYPE resource_state AS ENUM (
    'creating', 'leased', 'parking', 'idle', 'ready',
    'pending_cleanup', 'unconfirmed', 'destroyed', 'abandoned'
);
CREATE TYPE keep_mode AS ENUM ('stopped', 'running');

-- Everything that may exist at a provider. A row commits before the provider hears of it.
CREATE TABLE resources (
    id uuid PRIMARY KEY,
    kind resource_kind NOT NULL,
    -- These three are NULL for an orphan that was taken in to be destroyed.
    tenant text,
    environment_id uuid,
    environment text,

    -- All that a teardown needs.
    provider text NOT NULL,
    account_id uuid NOT NULL,
    revision_id uuid NOT NULL REFERENCES revisions,
    -- The secret_versions that were newest when the row was made.
    pinned_secrets bigint[] NOT NULL,
    handle text NOT NULL DEFAULT '',

    state resource_state NOT NULL,
    -- Who brought it into this state, and why.
    actor text NOT NULL,
    reason text NOT NULL,
    -- Counts updates, so that a write can depend on there having been none since a read.
    version bigint NOT NULL DEFAULT 0,
    created_at timestamptz NOT NULL DEFAULT now(),
    state_changed_at timestamptz NOT NULL DEFAULT now(),

    -- When a provider call is next due. While there is a claim, this is also when it lapses.
    due_at timestamptz,
    claim uuid,
    -- Calls made or failed in this state. Backoff goes by it.
    tries integer NOT NULL DEFAULT 0,
    last_error text,
    -- When it goes to cleanup if it is still creating, parking or idle.
    expires_at timestamptz,
    -- Until when a create or capture, or a stop, that was never answered can still land.
    create_settles_at timestamptz,
    stop_settles_at timestamptz,

    -- The template that a sandbox is made from, or the sandbox that a template is.
    source_id uuid,
    label text,
    -- The current or last lease. NULL means that nobody has ever used it.
    lease_id uuid,
    -- The W3C `traceparent` of the call that asked for that lease, or for this template.
    trace_parent text,
    reuse_key text,
    keep_mode keep_mode,
    work_dir text NOT NULL DEFAULT '',
    shell text NOT NULL DEFAULT '',
    -- NULL if the provider needs none.
    keep_alive_interval interval,
    -- The hard deadline that was asked for, the one that was granted, and a margin short of it.
    requested_deadline timestamptz,
    hard_deadline timestamptz,
    usable_until timestamptz,

    -- Teardown attempts begun, and the start of the one that is open.
    attempts integer NOT NULL DEFAULT 0,
    attempt_started_at timestamptz,
    stuck_at timestamptz,

    CONSTRAINT unfinished_rows_have_a_due_time CHECK (CASE
        WHEN state IN ('creating', 'parking', 'pending_cleanup', 'unconfirmed')
            THEN due_at IS NOT NULL
        WHEN state = 'idle' THEN expires_at IS NOT NULL
        WHEN state = 'leased' THEN lease_id IS NOT NULL -- whose expiry is the due time
        ELSE due_at IS NULL
    END),
    CONSTRAINT claims_lapse CHECK (claim IS NULL OR due_at IS NOT NULL),
    CONSTRAINT used_sandboxes_never_join_a_pool
        CHECK (state NOT IN ('parking', 'idle') OR lease_id IS NULL OR reuse_key IS NOT NULL),
    CONSTRAINT states_fit_the_kind CHECK (CASE kind
        WHEN 'sandbox' THEN state <> 'ready'
        ELSE state NOT IN ('leased', 'parking', 'idle')
    END)
);
CREATE INDEX cleanup_queue ON resources (account_id, due_at)
    WHERE state IN ('pending_cleanup', 'unconfirmed');
CREATE INDEX provision_queue ON resources (account_id, due_at)
    WHERE state IN ('creating', 'parking');
CREATE INDEX upkeep_queue ON resources (account_id, due_at)
    WHERE state IN ('leased', 'idle') AND due_at IS NOT NULL;
CREATE INDEX resources_by_expiry ON resources (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX cleanups_by_age ON resources (state_changed_at)
    WHERE state = 'pending_cleanup' AND stuck_at IS NULL;
CREATE INDEX resources_to_prune ON resources (state_changed_at) WHERE state = 'destroyed';
CREATE INDEX unfinished_resources ON resources (id) WHERE state <> 'destroyed';
CREATE INDEX resources_by_environment ON resources (environment_id, state)
    WHERE state <> 'destroyed';
CREATE INDEX resources_by_source ON resources (source_id)
    WHERE state = 'creating' AND source_id IS NOT NULL;
CREATE INDEX resources_by_revision ON resources (revision_id);
CREATE UNIQUE INDEX one_sandbox_for_a_reuse_key ON resources (environment_id, reuse_key)
    WHERE state IN ('creating', 'leased', 'parking', 'idle') AND reuse_key IS NOT NULL;

CREATE TABLE cleanup_attempts (
    resource_id uuid NOT NULL REFERENCES resources ON DELETE CASCADE,
    number integer NOT NULL,
    started_at timestamptz NOT NULL,
    ended_at timestamptz NOT NULL DEFAULT now(),
    error text,
    PRIMARY KEY (resource_id, number)
);

-- What bears this deployment's mark at a provider, and has no row in the ledger.
CREATE TABLE orphans (
    id uuid PRIMARY KEY,
    kind resource_kind NOT NULL,
    -- The revision whose config found it.
    revision_id uuid NOT NULL REFERENCES revisions,
    handle text NOT NULL,
    first_seen_at timestamptz NOT NULL DEFAULT now()
);

-- Leases ----------------------------------------------------------------------------------------

-- Statements and triggers compare these by their order.
CREATE TYPE lease_state AS ENUM ('acquiring', 'active', 'ended');
CREATE TYPE end_reason AS ENUM ('released', 'expired', 'revoked', 'failed', 'lost');
CREATE TYPE lease_origin AS ENUM ('created', 'pool', 'resumed', 'replaced');

CREATE TABLE leases (
    id uuid PRIMARY KEY,
    tenant text NOT NULL,
    environment_id uuid NOT NULL,
    environment text NOT NULL,
    sandbox_id uuid NOT NULL REFERENCES resources,
    origin lease_origin NOT NULL,
    replace_reason text,

    holder text,
    labels jsonb NOT NULL,
    request_id text,
    request_sha256 bytea,
    reuse_key text,
    on_expiry keep_mode CHECK (on_expiry IS NULL OR reuse_key IS NOT NULL),
    ttl interval NOT NULL CHECK (ttl > '0'),

    state lease_state NOT NULL,
    -- Who brought it into this state.
    actor text NOT NULL,
    end_reason end_reason,
    end_detail text,
    -- For a lease that failed: the ErrorReason with which to answer those who wait for it.
    error_reason text,

    created_at timestamptz NOT NULL DEFAULT now(),
    -- Its due time.
    expires_at timestamptz NOT NULL,
    max_expires_at timestamptz NOT NULL,
    recovered_at timestamptz,
    ended_at timestamptz,

    CONSTRAINT ends_have_a_reason_and_a_time
        CHECK ((state = 'ended') = (end_reason IS NOT NULL) AND (state = 'ended') = (ended_at IS NOT NULL))
);
CREATE UNIQUE INDEX one_lease_for_a_sandbox ON leases (sandbox_id) WHERE state <> 'ended';
CREATE UNIQUE INDEX one_lease_for_a_reuse_key ON leases (environment_id, reuse_key)
    WHERE state <> 'ended' AND reuse_key IS NOT NULL;
CREATE UNIQUE INDEX one_lease_for_a_request ON leases (tenant, request_id)
    WHERE request_id IS NOT NULL;
CREATE INDEX leases_by_expiry ON leases (expires_at) WHERE state <> 'ended';
CREATE INDEX unended_leases ON leases (id) WHERE state <> 'ended';
CREATE INDEX leases_by_holder ON leases (tenant, holder, id) WHERE holder IS NOT NULL;
CREATE INDEX leases_to_prune ON leases (ended_at) WHERE state = 'ended';
CREATE INDEX leases_by_sandbox ON leases (sandbox_id);

-- The event log ---------------------------------------------------------------------------------

-- Events are written here. Ids are drawn before commit, so a reader who went by them could pass one
-- that commits late. Instead, one writer at a time moves those that have committed to the log.
CREATE TABLE new_events (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT now(),
    type text NOT NULL,
    actor text NOT NULL,
    reason text NOT NULL DEFAULT '',
    tenant text,
    environment text,
    lease_id uuid,
    resource_id uuid,
    subject text
) WITH (vacuum_truncate = false); -- which would lock out every transition

-- Never updated.
CREATE TABLE events (
    position bigint PRIMARY KEY,
    created_at timestamptz NOT NULL,
    type text NOT NULL,
    actor text NOT NULL,
    reason text NOT NULL,
    tenant text,
    environment text,
    lease_id uuid,
    resource_id uuid,
    subject text
);
CREATE INDEX events_by_lease ON events (lease_id) WHERE lease_id IS NOT NULL;
CREATE INDEX events_by_resource ON events (resource_id) WHERE resource_id IS NOT NULL;

CREATE TABLE event_head (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    position bigint NOT NULL DEFAULT 0
);
INSERT INTO event_head DEFAULT VALUES;

-- The state machines. No statement can make an illegal transition, or a legal one unrecorded.

CREATE FUNCTION check_resource_update() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.version := OLD.version + 1;
    IF NEW.state <> OLD.state THEN
        IF NEW.state::text <> ALL (CASE OLD.state
            WHEN 'creating'        THEN '{leased, idle, ready, pending_cleanup}'
            WHEN 'leased'          THEN '{parking, idle, pending_cleanup}'
            WHEN 'parking'         THEN '{idle, pending_cleanup}'
            WHEN 'idle'            THEN '{leased, pending_cleanup}'
            WHEN 'pending_cleanup' THEN '{destroyed, unconfirmed, abandoned}'
            WHEN 'unconfirmed'     THEN '{destroyed, pending_cleanup}'
            ELSE '{pending_cleanup}'
        END::text[]) THEN
            RAISE '% % cannot go from % to %', OLD.kind, OLD.id, OLD.state, NEW.state;
        END IF;
        NEW.state_changed_at := now();
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER check_update BEFORE UPDATE ON resources
    FOR EACH ROW EXECUTE FUNCTION check_resource_update();

CREATE FUNCTION record_resource_event() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.state IS DISTINCT FROM OLD.state THEN
        INSERT INTO new_events (type, actor, reason, tenant, environment, lease_id, resource_id, subject)
        VALUES (NEW.kind::text || '_' || NEW.state::text, NEW.actor, NEW.reason,
                NEW.tenant, NEW.environment, NEW.lease_id, NEW.id, NEW.provider);
    ELSE
        INSERT INTO new_events (type, actor, reason, tenant, environment, lease_id, resource_id, subject)
        VALUES ('cleanup_stuck', 'system', coalesce(NEW.last_error, 'no attempt has finished'),
                NEW.tenant, NEW.environment, NEW.lease_id, NEW.id, NEW.provider);
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER record_insert AFTER INSERT ON resources
    FOR EACH ROW EXECUTE FUNCTION record_resource_event();
CREATE TRIGGER record_update AFTER UPDATE ON resources FOR EACH ROW
    WHEN (NEW.state <> OLD.state OR (OLD.stuck_at IS NULL AND NEW.stuck_at IS NOT NULL))
    EXECUTE FUNCTION record_resource_event();

CREATE FUNCTION record_lease_event() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.state < OLD.state THEN
        RAISE 'lease % cannot go from % to %', OLD.id, OLD.state, NEW.state;
    END IF;
    INSERT INTO new_events (type, actor, reason, tenant, environment, lease_id, resource_id)
    VALUES ('lease_' || NEW.state::text, NEW.actor,
            CASE NEW.state
                WHEN 'ended' THEN concat_ws(': ', NEW.end_reason, NEW.end_detail)
                ELSE concat_ws(': ', NEW.origin, NEW.replace_reason)
            END,
            NEW.tenant, NEW.environment, NEW.id, NEW.sandbox_id);
    RETURN NULL;
END $$;
CREATE TRIGGER record_insert AFTER INSERT ON leases
    FOR EACH ROW EXECUTE FUNCTION record_lease_event();
CREATE TRIGGER record_update AFTER UPDATE ON leases FOR EACH ROW
    WHEN (NEW.state <> OLD.state) EXECUTE FUNCTION record_lease_event();
