-- What reads a large table is left to `migration_steps`, so this is as quick on a large database as on
-- an empty one. Replicas of the previous release can run beside it.

-- Plans -----------------------------------------------------------------------------------------

-- Always true. An index that has it in its predicate serves only the statements that repeat it. The
-- planner keeps no statistics on it and takes it to hold for few rows, so it prefers that index to any
-- other way of reading a large table, whatever it last learned about that table.
CREATE FUNCTION indexed_by(index_name text, id anyelement) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT num_nulls(id, index_name) = 0
$$;

-- True if `condition` is. The planner takes it to hold for nearly all rows, so it reads an index in order
-- and stops at the limit. If it expected few, it might read all of them, and sort.
CREATE FUNCTION likely(condition boolean) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT nullif(condition, false) IS NOT NULL
$$;

-- Leases by label. A lease's rows move when it ends. Filling the table can leave a row that says
-- otherwise than its lease, so readers check.
CREATE TABLE lease_labels (
    key text,
    value text,
    tenant text,
    has_ended boolean,
    lease_id uuid,
    PRIMARY KEY (key, value, tenant, has_ended, lease_id)
);

CREATE FUNCTION index_labels() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    label record;
BEGIN
    FOR label IN SELECT * FROM jsonb_each_text(OLD.labels) LOOP
        DELETE FROM lease_labels WHERE (key, value, tenant, has_ended, lease_id)
            = (label.key, label.value, OLD.tenant, OLD.state = 'ended', OLD.id);
    END LOOP;
    INSERT INTO lease_labels
    SELECT key, value, NEW.tenant, NEW.state = 'ended', NEW.id FROM jsonb_each_text(NEW.labels)
    ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;

-- Events by time: all up to `position` were written before `marked_at`.
CREATE TABLE event_marks (
    position bigint PRIMARY KEY,
    marked_at timestamptz NOT NULL DEFAULT clock_timestamp()
);
CREATE INDEX event_marks_by_time ON event_marks (marked_at) WHERE indexed_by('event_marks_by_time', position);
INSERT INTO event_marks SELECT position FROM event_head;

-- Copies ----------------------------------------------------------------------------------------

-- Two restores of one dump can draw the same OIDs. But a restore writes this row in a transaction of
-- its own, and that is not the one which recorded the identity.
CREATE TABLE identity_stamp (singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton));
INSERT INTO identity_stamp DEFAULT VALUES;
UPDATE deployment SET identity = identity || jsonb_build_object('stamp', (SELECT xmin::text FROM identity_stamp));

-- The identity to record for this database.
CREATE FUNCTION new_identity() RETURNS jsonb LANGUAGE sql AS $$
    UPDATE identity_stamp SET singleton = true
    RETURNING database_identity() || jsonb_build_object('stamp', xmin::text)
$$;

CREATE OR REPLACE FUNCTION is_another_database(recorded jsonb) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    this jsonb := database_identity();
BEGIN
    RETURN recorded->>'database' <> this->>'database' OR coalesce(
        recorded->>'cluster' <> this->>'cluster',
        recorded->>'table' <> this->>'table' OR recorded->>'stamp' <> (SELECT xmin::text FROM identity_stamp),
        false);
END $$;

-- Rolling upgrades ------------------------------------------------------------------------------

-- The last heartbeat of a replica that does not know this migration. A new database has had none:
-- all its migrations are one transaction, in which `now()` stands still.
CREATE TABLE old_replicas (singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton), seen_at timestamptz);
INSERT INTO old_replicas (seen_at) SELECT nullif(heartbeat_at, now()) FROM deployment;

CREATE FUNCTION has_old_replicas() RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM old_replicas WHERE seen_at > statement_timestamp() - interval '5 seconds')
$$;

CREATE FUNCTION note_old_replica() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE old_replicas SET seen_at = now();
    RETURN NULL;
END $$;
CREATE TRIGGER note_old_replica AFTER UPDATE OF heartbeat_at ON deployment FOR EACH ROW
    WHEN (current_setting('application_name') = 'leasehold') EXECUTE FUNCTION note_old_replica();

-- What remains of a migration. The replicas run these in order while they serve, and each can be run again.
CREATE TABLE migration_steps (
    position integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- The index or table that it is about.
    subject text NOT NULL,
    statement text NOT NULL,
    waits_for_old_replicas boolean NOT NULL DEFAULT false,
    begun_at timestamptz
);

INSERT INTO migration_steps (subject, statement)
SELECT name, format('CREATE %s INDEX CONCURRENTLY IF NOT EXISTS %s ON %s WHERE %s AND indexed_by(%L, %s)',
    CASE WHEN starts_with(name, 'one_') THEN 'UNIQUE' END, name, columns, condition, name,
    CASE WHEN starts_with(columns, 'events') THEN 'position' ELSE 'id' END)
FROM (VALUES
    -- One for each filter of a list. Counts use them too. These come first, since no older index
    -- stands in for them meanwhile.
    ('resources_in_state', 'resources (state, kind, id)', 'true'),
    ('resources_of_tenant', 'resources (tenant, state, kind, id)', 'true'),
    ('resources_of_environment', 'resources (environment_id, state, kind, id)', 'true'),
    ('resources_of_account', 'resources (account_id, state, kind, id)', 'true'),
    ('resources_of_reuse_key', 'resources (tenant, reuse_key, state, kind, id)', 'reuse_key IS NOT NULL'),
    ('leases_in_state', 'leases (state, id)', 'true'),
    ('leases_of_tenant', 'leases (tenant, state, id)', 'true'),
    ('leases_of_environment', 'leases (environment_id, state, id)', 'true'),
    ('leases_of_holder', 'leases (tenant, holder, state, id)', 'holder IS NOT NULL'),
    ('stuck_cleanups', 'resources (id)', $$state = 'pending_cleanup' AND stuck_at IS NOT NULL$$),
    ('events_of_lease', 'events (lease_id, position)', 'lease_id IS NOT NULL'),
    ('events_of_resource', 'events (resource_id, position)', 'resource_id IS NOT NULL'),
    ('events_of_tenant', 'events (tenant, position)', 'true'),
    ('events_of_environment', 'events (tenant, environment, position)', 'true'),
    ('events_of_type', $$events (coalesce(tenant, ''), type, position)$$, 'true'),
    ('keys_of_tenant', 'keys (tenant, id)', 'true'),

    -- What is due.
    ('expiring_leases', 'leases (expires_at)', $$state <> 'ended'$$),
    ('expiring_resources', 'resources (expires_at)', 'expires_at IS NOT NULL'),
    ('due_cleanups', 'resources (account_id, due_at)', $$state IN ('pending_cleanup', 'unconfirmed')$$),
    ('due_provisions', 'resources (account_id, due_at)', $$state IN ('creating', 'parking')$$),
    ('due_upkeeps', 'resources (account_id, due_at)', $$state IN ('leased', 'idle') AND due_at IS NOT NULL$$),
    ('unstuck_cleanups', 'resources (state_changed_at)', $$state = 'pending_cleanup' AND stuck_at IS NULL$$),
    ('ended_leases', 'leases ((request_id IS NOT NULL), ended_at)', $$state = 'ended'$$),
    ('destroyed_resources', 'resources (state_changed_at)', $$state = 'destroyed'$$),

    -- What a lease is placed by.
    ('one_lease_per_sandbox', 'leases (sandbox_id)', $$state <> 'ended'$$),
    ('one_lease_per_reuse_key', 'leases (environment_id, reuse_key)', $$state <> 'ended' AND reuse_key IS NOT NULL$$),
    ('one_sandbox_per_reuse_key', 'resources (environment_id, reuse_key)',
        $$state IN ('creating', 'leased', 'parking', 'idle') AND reuse_key IS NOT NULL$$),
    ('pooled_sandboxes', 'resources (environment_id, state, id)',
        $$state IN ('creating', 'idle') AND kind = 'sandbox' AND lease_id IS NULL$$),
    ('dependent_resources', 'resources (source_id)', $$state = 'creating' AND source_id IS NOT NULL$$)
) AS indexes (name, columns, condition);

INSERT INTO migration_steps (subject, statement) VALUES
    ('lease_labels', $$INSERT INTO lease_labels
        SELECT key, value, tenant, state = 'ended', id FROM leases, jsonb_each_text(labels) ON CONFLICT DO NOTHING$$),
    ('event_marks', $$INSERT INTO event_marks
        SELECT * FROM (SELECT position, max(created_at) OVER (ORDER BY position) FROM events) latest
        WHERE position % 100 = 0 ON CONFLICT DO NOTHING$$),
    -- The checks of foreign keys cannot name an index, so the planner is told that one value has few rows.
    -- That is untrue of a revision: a join on `revision_id` would look cheap, and read all of its history.
    ('resources', 'ALTER TABLE resources ALTER revision_id SET (n_distinct = -0.5)'),
    ('leases', 'ALTER TABLE leases ALTER sandbox_id SET (n_distinct = -0.5)'),
    ('cleanup_attempts', 'ALTER TABLE cleanup_attempts ALTER resource_id SET (n_distinct = -0.5)');
INSERT INTO migration_steps (subject, statement)
SELECT 'statistics', 'ANALYZE resources, leases, cleanup_attempts' FROM old_replicas WHERE seen_at IS NOT NULL;

INSERT INTO migration_steps (subject, statement, waits_for_old_replicas)
SELECT name, 'DROP INDEX CONCURRENTLY IF EXISTS ' || name, true FROM unnest(ARRAY[
    'cleanup_queue', 'provision_queue', 'upkeep_queue', 'resources_by_expiry', 'cleanups_by_age',
    'resources_to_prune', 'unfinished_resources', 'resources_by_environment', 'resources_by_source',
    'one_sandbox_for_a_reuse_key', 'one_lease_for_a_sandbox', 'one_lease_for_a_reuse_key', 'leases_by_expiry',
    'unended_leases', 'leases_by_holder', 'leases_to_prune', 'events_by_lease', 'events_by_resource'
]) name;

-- Last, so that renewals wait for its locks only until the commit ---------------------------------

CREATE TRIGGER index_new_labels AFTER INSERT ON leases FOR EACH ROW
    WHEN (NEW.labels <> '{}') EXECUTE FUNCTION index_labels();
CREATE TRIGGER index_ended_labels AFTER UPDATE ON leases FOR EACH ROW
    WHEN (NEW.labels <> '{}' AND NEW.state = 'ended' AND OLD.state <> 'ended') EXECUTE FUNCTION index_labels();
CREATE TRIGGER index_pruned_labels AFTER DELETE ON leases FOR EACH ROW
    WHEN (OLD.labels <> '{}') EXECUTE FUNCTION index_labels();

-- A new database takes its steps at once.
DO $$
DECLARE
    step text;
BEGIN
    IF (SELECT seen_at IS NULL FROM old_replicas) THEN
        FOR step IN SELECT statement FROM migration_steps ORDER BY position LOOP
            EXECUTE replace(step, ' CONCURRENTLY', '');
        END LOOP;
        DELETE FROM migration_steps;
    END IF;
END $$;
