-- A page of leases, newest first, by the method of `resources/list.sql`.
-- $1 after id, $2 limit, $3 whether ended ones count, $4 tenant, $5 environment, $6 holder, $7 labels,
-- $8 which index to use
SELECT l.id, l.tenant, l.environment, l.origin, l.replace_reason, l.holder, l.labels, l.request_id,
    l.request_sha256, l.reuse_key, l.on_expiry, l.ttl, l.state, l.end_reason, l.end_detail, l.error_reason,
    l.created_at, l.expires_at, l.max_expires_at, l.recovered_at, l.ended_at, l.sandbox_id,
    r.handle, r.provider, r.account_id, r.revision_id, r.pinned_secrets, r.source_id AS template_id,
    l.choices, r.settings, r.state_changed_at AS sandbox_changed_at, r.work_dir, r.shell, r.claim, r.trace_parent,
    now() AS "read_at!", (SELECT revision_id FROM environments WHERE id = l.environment_id) AS "current_revision_id: RevisionId"
FROM leases l JOIN resources r ON r.id = l.sandbox_id
WHERE l.id = ANY(ARRAY(
    WITH matching AS NOT MATERIALIZED (
        SELECT * FROM leases
        WHERE id < coalesce($1::uuid, 'ffffffff-ffff-ffff-ffff-ffffffffffff')
            AND likely(($4::text IS NULL OR tenant = $4)
                AND ($5::text IS NULL OR environment = $5)
                AND ($6::text IS NULL OR holder = $6)
                AND labels @> $7::jsonb)
    ), ranges AS (
        SELECT * FROM unnest(enum_range(NULL::lease_state)) state WHERE $3::boolean OR state <> 'ended'
    ), rarest_label AS (
        SELECT * FROM jsonb_each_text($7) label
        ORDER BY (SELECT count(*) FROM (
            SELECT FROM lease_labels WHERE (key, value) = (label.key, label.value)
            ORDER BY tenant, has_ended, lease_id LIMIT (SELECT 500)) first)
        LIMIT 1
    ), found AS (
        SELECT page.id FROM ranges g, LATERAL (
            SELECT id FROM matching WHERE indexed_by('leases_in_state', id) AND state = g.state
            ORDER BY id DESC LIMIT (SELECT $2::bigint)) page
        WHERE $8::text = 'state'

        UNION ALL
        SELECT page.id FROM ranges g, LATERAL (
            SELECT id FROM matching WHERE indexed_by('leases_of_tenant', id) AND (tenant, state) = ($4, g.state)
            ORDER BY id DESC LIMIT (SELECT $2)) page
        WHERE $8 = 'tenant'

        UNION ALL
        SELECT page.id FROM ranges g, environments e, LATERAL (
            SELECT id FROM matching WHERE indexed_by('leases_of_environment', id)
                AND (environment_id, state) = (e.id, g.state)
            ORDER BY id DESC LIMIT (SELECT $2)) page
        WHERE $8 = 'environment' AND e.tenant = coalesce($4, e.tenant) AND e.name = $5

        UNION ALL
        SELECT page.id FROM ranges g, tenants t, LATERAL (
            SELECT id FROM matching WHERE indexed_by('leases_of_holder', id)
                AND (tenant, holder, state) = (t.name, $6, g.state)
            ORDER BY id DESC LIMIT (SELECT $2)) page
        WHERE $8 = 'holder' AND t.name = coalesce($4, t.name)

        UNION ALL
        SELECT page.id FROM rarest_label label, tenants t, (SELECT DISTINCT state = 'ended' FROM ranges) g (has_ended), LATERAL (
            SELECT lease_id AS id FROM lease_labels
            WHERE (key, value, tenant, has_ended) = (label.key, label.value, t.name, g.has_ended)
                AND lease_id < coalesce($1, 'ffffffff-ffff-ffff-ffff-ffffffffffff')
                AND likely((SELECT state = 'ended' FROM matching WHERE id = lease_id) = has_ended)
            ORDER BY lease_id DESC LIMIT (SELECT $2)) page
        WHERE $8 = 'label' AND t.name = coalesce($4, t.name)
    )
    SELECT id FROM found ORDER BY id DESC LIMIT $2
))
ORDER BY l.id DESC;
