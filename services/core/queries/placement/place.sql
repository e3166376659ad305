-- Adds leases, each with a sandbox: the resumed one, else one from the pool, else a new row. It adds none if the
-- environment is not as it was read, and skips a lease whose request id is taken.
-- A lease from the pool is active at once. A new row starts out claimed and with its create recorded, so that
-- the create can follow the commit. Its claim runs from `locked_at`, which is returned as `read_at`.
-- The snapshot is from before any wait for the environment's lock. Only the rows that it locks are read again.
-- $1 to $4 as for `environments/lock_shared.sql`
-- For each lease: $5 id, $6 actor, $7 holder, $8 labels, $9 request id, $10 the request's hash, $11 reuse key,
-- $12 on_expiry, $13 TTL, $14 choices, $15 trace parent, $16 an id for a new row
-- $17 the resumed sandbox, $18 why a kept one was replaced, $19 settings, $20 acquire timeout
-- For the pool: $21 whether it fits, $22 how long a sandbox is needed, $23 how long a lease without a reuse key may use one
-- For new rows: $24 the most, $25 template, $26 lifetime, $27 margin, $28 keep-alive interval, $29 claim TTL, $30 settle window
WITH queued AS MATERIALIZED (
    SELECT pg_advisory_xact_lock_shared(hashtextextended($1::uuid::text, 0))
), unchanged AS MATERIALIZED (
    SELECT id, tenant, name FROM environments, queued
    WHERE id = $1 AND revision_id = $2 AND state = 'active'
        AND $3 = (SELECT max_sandboxes IS NOT NULL FROM tenants WHERE name = tenant) AND $4 = is_over_budget(tenant, name)
    FOR SHARE OF environments
), recipe AS MATERIALIZED (
    SELECT e.tenant, e.id AS environment_id, e.name AS environment, v.provider, v.account_id, v.id AS revision_id,
        newest_secret_versions(e.tenant, v.secrets) AS pinned_secrets, clock_timestamp() AS locked_at
    FROM unchanged e, revisions v WHERE v.id = $2
), job AS MATERIALIZED (
    SELECT job.*, row_number() OVER () AS turn
    FROM recipe, unnest($5::uuid[], $6::text[], $7::text[], $8::jsonb[], $9::text[], $10::bytea[], $11::text[],
            $12::keep_mode[], $13::interval[], $14::jsonb[], $15::text[], $16::uuid[]
        ) AS job (id, actor, holder, labels, request_id, request_sha256, reuse_key, on_expiry, ttl, choices, trace_parent, new_id)
    -- After a long wait, the core may be about to give up on this statement, which would commit all the same.
    WHERE locked_at < statement_timestamp() + interval '5 seconds'
        AND (SELECT true FROM leases WHERE tenant = recipe.tenant AND request_id = job.request_id) IS NULL
), pool AS MATERIALIZED (
    SELECT ARRAY(
        SELECT id FROM resources
        WHERE indexed_by('pooled_sandboxes', id) AND environment_id = $1 AND state = 'idle'
            AND kind = 'sandbox' AND lease_id IS NULL AND likely(usable_until >= now() + $22::interval AND settings = $19)
        ORDER BY id LIMIT (SELECT count(*) FROM job WHERE $21::boolean) FOR UPDATE SKIP LOCKED) AS ids
), taken AS (
    UPDATE resources r SET state = 'leased', actor = job.actor, reason = 'it was taken from the pool',
        lease_id = job.id, reuse_key = job.reuse_key, trace_parent = job.trace_parent, expires_at = NULL,
        usable_until = least(usable_until, CASE WHEN job.reuse_key IS NULL THEN now() + $23::interval END)
    FROM job, pool WHERE r.id = pool.ids[turn]
    RETURNING r.*
), retired AS (
    -- An edit empties the pool in its own transaction, but a worker's defaults can change without one.
    UPDATE resources SET state = 'pending_cleanup', actor = 'system', reason = 'its provider''s defaults have changed',
        due_at = now(), claim = NULL, tries = 0, last_error = NULL, expires_at = NULL, stuck_at = NULL
    WHERE $21 AND (SELECT count(*) FROM job) > (SELECT cardinality(ids) FROM pool) AND id = ANY(ARRAY(
        SELECT id FROM resources
        WHERE indexed_by('pooled_sandboxes', id) AND environment_id = $1 AND state = 'idle' AND kind = 'sandbox'
            AND lease_id IS NULL AND likely(settings <> $19)
        FOR UPDATE SKIP LOCKED))
), created AS (
    INSERT INTO resources (
        id, actor, lease_id, reuse_key, trace_parent,
        tenant, environment_id, environment, provider, account_id, revision_id, pinned_secrets, source_id,
        settings, kind, state, requested_deadline, usable_until, keep_alive_interval,
        reason, claim, due_at, tries, create_settles_at)
    SELECT new_id, actor, id, reuse_key, trace_parent,
        tenant, environment_id, environment, provider, account_id, revision_id, pinned_secrets, $25,
        $19, 'sandbox', 'creating', now() + $26::interval, now() + $26 - $27::interval, $28,
        'a lease needs it', gen_random_uuid(), locked_at + $29::interval, 1, locked_at + $29 + $30::interval
    FROM recipe, job, pool WHERE turn - cardinality(pool.ids) BETWEEN 1 AND $24::bigint
    RETURNING *
), r AS MATERIALIZED (
    SELECT *, 'pool'::lease_origin AS origin FROM taken
    UNION ALL SELECT *, 'created' FROM created
    UNION ALL SELECT *, 'resumed' FROM resources WHERE id = $17
), l AS (
    INSERT INTO leases (id, sandbox_id, holder, labels, request_id, request_sha256, on_expiry, ttl,
        origin, replace_reason, tenant, environment_id, environment, reuse_key, actor, state,
        expires_at, expiry_check_at, max_expires_at, choices)
    SELECT job.id, r.id, holder, labels, request_id, request_sha256, on_expiry, ttl,
        CASE WHEN $18::text IS NULL THEN origin ELSE 'replaced' END, $18,
        tenant, environment_id, environment, r.reuse_key, r.actor,
        CASE origin WHEN 'pool' THEN 'active' ELSE 'acquiring' END::lease_state, expiry, expiry, usable_until, choices
    FROM job JOIN r ON r.lease_id = job.id,
        LATERAL (SELECT least(now() + CASE origin WHEN 'pool' THEN ttl ELSE $20::interval END, usable_until)) due (expiry)
    -- The sort puts the sandboxes' events first.
    ORDER BY turn
    RETURNING *
)
SELECT l.id, l.tenant, l.environment, l.origin, l.replace_reason, l.holder, l.labels, l.request_id,
    l.request_sha256, l.reuse_key, l.on_expiry, l.ttl, l.state, l.end_reason, l.end_detail, l.error_reason,
    l.created_at, l.expires_at, l.max_expires_at, l.recovered_at, l.ended_at, l.sandbox_id,
    r.handle AS "handle!", r.provider AS "provider!", r.account_id AS "account_id!: _", r.revision_id AS "revision_id!: _",
    r.pinned_secrets AS "pinned_secrets!", r.source_id AS "template_id: _", l.choices, r.settings AS "settings!: _",
    r.state_changed_at AS "sandbox_changed_at!", r.work_dir AS "work_dir!", r.shell AS "shell!", r.claim AS "claim: _",
    r.trace_parent, (SELECT locked_at FROM recipe) AS "read_at!", $2 AS "current_revision_id: RevisionId"
FROM l JOIN r ON r.id = l.sandbox_id;
