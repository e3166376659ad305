-- No triggers, for speed.
SET session_replication_role = replica;
CREATE TEMPORARY SEQUENCE copies;
CREATE TEMPORARY TABLE model_lease AS TABLE leases;
CREATE TEMPORARY TABLE model_sandbox AS TABLE resources;

-- Adds `count` sandboxes in a state, with their leases and events, as copies of the first lease.
-- `resource` and `lease` are the columns to change.
CREATE FUNCTION pg_temp.add(count int, state text, resource jsonb, lease jsonb) RETURNS void LANGUAGE sql AS $$
    WITH copies AS (
        SELECT (lpad(to_hex(nextval('copies')), 12, '0') || '70008000000000000000')::uuid AS id FROM generate_series(1, count)
    ), sandboxes AS (
        INSERT INTO resources SELECT copy.* FROM copies c, model_sandbox r,
            jsonb_populate_record(r, jsonb_build_object('id', c.id, 'lease_id', c.id, 'reuse_key', c.id, 'state', add.state) || resource) copy
        RETURNING *
    ), logged AS (
        INSERT INTO events SELECT (SELECT position FROM event_head) + row_number() OVER (), now(), 'lease_ended',
            actor, reason, tenant, environment, lease_id, id FROM sandboxes
    ), leased AS (
        INSERT INTO leases SELECT copy.* FROM copies c, model_lease l,
            jsonb_populate_record(l, jsonb_build_object('id', c.id, 'sandbox_id', c.id, 'request_id', c.id, 'reuse_key', c.id) || lease) copy
        WHERE lease IS NOT NULL RETURNING *
    )
    INSERT INTO lease_labels SELECT key, value, tenant, leased.state = 'ended', id FROM leased, jsonb_each_text(labels);
    UPDATE event_head SET position = (SELECT max(position) FROM events);
$$;

CREATE FUNCTION pg_temp.add_finished(count int) RETURNS void LANGUAGE sql AS $$
    SELECT pg_temp.add(3000, 'destroyed', '{"state_changed_at": "2001-01-01"}', '{"ended_at": "2001-01-01"}');
    SELECT pg_temp.add(count - 3000, 'destroyed', '{}', '{}');
    INSERT INTO usage_spans (sandbox_id, tenant, environment, phase, cpu, gib, cost_per_hour, during)
    SELECT id, tenant, environment, 'leased', 0, 0, 0, tstzrange(ended_at - interval '1 minute', ended_at)
    FROM model_sandbox, generate_series(1, count) n,
        LATERAL (SELECT CASE WHEN n <= 3000 THEN '2001-01-01' ELSE now() - interval '3 hours' END AS ended_at) span;
$$;

CREATE FUNCTION pg_temp.add_live(count int) RETURNS void LANGUAGE sql AS $$
    SELECT pg_temp.add(3000, 'leased', '{}',
        '{"state": "active", "end_reason": null, "ended_at": null, "expires_at": "2001-01-01", "expiry_check_at": "2001-01-01"}');
    SELECT pg_temp.add(count * 2 / 5 - 3000, 'leased', '{"due_at": "2999-01-01"}',
        '{"state": "active", "end_reason": null, "ended_at": null, "expires_at": "2999-01-01", "expiry_check_at": "2001-01-02"}');
    SELECT pg_temp.add(count / 5, 'idle', '{"expires_at": "2999-01-01"}', '{}');
    SELECT pg_temp.add(count / 5, 'pending_cleanup', '{"due_at": "2999-01-01", "state_changed_at": "2999-01-01"}', '{}');
    SELECT pg_temp.add(count / 5, 'creating', '{"due_at": "2999-01-01"}', NULL);
$$;
