-- The ids on a page of resources, newest first.
--
-- Each index is in the order of ids only within one value of its other columns. So a page is read from
-- each such range, and the pages are merged. `$11` picks the index.
WITH matching AS NOT MATERIALIZED (
    SELECT * FROM resources
    WHERE id < coalesce($1::uuid, 'ffffffff-ffff-ffff-ffff-ffffffffffff')
        AND likely(($5::text IS NULL OR tenant = $5)
            AND ($6::text IS NULL OR environment = $6)
            AND ($7::text IS NULL OR provider = $7)
            AND ($8::uuid IS NULL OR account_id = $8)
            AND ($9::text IS NULL OR reuse_key = $9)
            AND (NOT $10::boolean OR state = 'pending_cleanup' AND stuck_at IS NOT NULL))
), ranges AS (
    SELECT * FROM unnest(enum_range(NULL::resource_state)) state, unnest(enum_range(NULL::resource_kind)) kind
    WHERE (state = ANY($3::resource_state[]) OR cardinality($3) = 0 AND state <> 'destroyed')
        AND kind = coalesce($4::resource_kind, kind)
), found AS (
    SELECT page.id FROM ranges g, LATERAL (
        SELECT id FROM matching WHERE indexed_by('resources_in_state', id) AND (state, kind) = (g.state, g.kind)
        ORDER BY id DESC LIMIT (SELECT $2::bigint)) page
    WHERE $11::text = 'state'

    UNION ALL
    SELECT page.id FROM ranges g, LATERAL (
        SELECT id FROM matching WHERE indexed_by('resources_of_tenant', id)
            AND (tenant, state, kind) = ($5, g.state, g.kind)
        ORDER BY id DESC LIMIT (SELECT $2)) page
    WHERE $11 = 'tenant'

    UNION ALL
    SELECT page.id FROM ranges g, environments e, LATERAL (
        SELECT id FROM matching WHERE indexed_by('resources_of_environment', id)
            AND (environment_id, state, kind) = (e.id, g.state, g.kind)
        ORDER BY id DESC LIMIT (SELECT $2)) page
    WHERE $11 = 'environment' AND e.tenant = coalesce($5, e.tenant) AND e.name = coalesce($6, e.name)
        AND ($7 IS NULL OR EXISTS (SELECT FROM revisions WHERE environment_id = e.id AND provider = $7))

    UNION ALL
    SELECT page.id FROM ranges g, accounts a, LATERAL (
        SELECT id FROM matching WHERE indexed_by('resources_of_account', id)
            AND (account_id, state, kind) = (a.id, g.state, g.kind)
        ORDER BY id DESC LIMIT (SELECT $2)) page
    WHERE $11 = 'account' AND a.provider = coalesce($7, a.provider) AND a.id = coalesce($8, a.id)

    UNION ALL
    SELECT page.id FROM ranges g, tenants t, LATERAL (
        SELECT id FROM matching WHERE indexed_by('resources_of_reuse_key', id)
            AND (tenant, reuse_key, state, kind) = (t.name, $9, g.state, g.kind)
        ORDER BY id DESC LIMIT (SELECT $2)) page
    WHERE $11 = 'reuse_key' AND t.name = coalesce($5, t.name)

    UNION ALL
    SELECT id FROM (
        SELECT id FROM matching WHERE indexed_by('stuck_cleanups', id)
            AND state = 'pending_cleanup' AND stuck_at IS NOT NULL AND likely(kind = coalesce($4, kind))
        ORDER BY id DESC LIMIT (SELECT $2)) page
    WHERE $11 = 'stuck'
)
SELECT id FROM found ORDER BY id DESC LIMIT $2
