-- A lease from the pool is active at once.
-- $1 ids, $2 sandboxes, $3 holders, $4 labels, $5 request ids, $6 the requests' hashes, $7 on_expiry,
-- $8 TTLs, $9 origins, $10 why a kept sandbox was replaced, $11 acquire timeout, $12 choices
WITH l AS (
    INSERT INTO leases (id, sandbox_id, holder, labels, request_id, request_sha256, on_expiry, ttl,
        origin, replace_reason, tenant, environment_id, environment, reuse_key, actor, state,
        expires_at, expiry_check_at, max_expires_at, choices)
    SELECT new.id, r.id, holder, labels, request_id, request_sha256, on_expiry, ttl,
        CASE WHEN $10::text IS NULL THEN origin ELSE 'replaced' END, $10,
        tenant, environment_id, environment, reuse_key, actor,
        CASE origin WHEN 'pool' THEN 'active' ELSE 'acquiring' END::lease_state,
        expiry, expiry, usable_until, choices
    FROM unnest($1::uuid[], $2::uuid[], $3::text[], $4::jsonb[], $5::text[], $6::bytea[], $7::keep_mode[],
            $8::interval[], $9::lease_origin[], $12::jsonb[]
        ) AS new (id, sandbox_id, holder, labels, request_id, request_sha256, on_expiry, ttl, origin, choices)
        JOIN resources r ON r.id = new.sandbox_id,
        LATERAL (SELECT least(now() + CASE origin WHEN 'pool' THEN ttl ELSE $11::interval END, usable_until)) due (expiry)
    RETURNING *
)
SELECT l.id, l.tenant, l.environment, l.origin, l.replace_reason, l.holder, l.labels, l.request_id,
    l.request_sha256, l.reuse_key, l.on_expiry, l.ttl, l.state, l.end_reason, l.end_detail, l.error_reason,
    l.created_at, l.expires_at, l.max_expires_at, l.recovered_at, l.ended_at, l.sandbox_id,
    r.handle, r.provider, r.account_id, r.revision_id, r.pinned_secrets, r.source_id AS template_id,
    l.choices, r.settings, r.state_changed_at AS sandbox_changed_at, r.work_dir, r.shell, r.claim, r.trace_parent,
    now() AS "read_at!", (SELECT revision_id FROM environments WHERE id = l.environment_id) AS "current_revision_id: RevisionId"
FROM l JOIN resources r ON r.id = l.sandbox_id;
