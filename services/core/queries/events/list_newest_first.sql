-- A page of events, by the method of `resources/list.sql`.
-- $1 after position, $2 before position, $3 limit, $4 tenant, $5 environment, $6 lease, $7 resource,
-- $8 types, $9 since, $10 which index to use
WITH matching AS NOT MATERIALIZED (
    SELECT * FROM events
    WHERE position < $2::bigint AND position > greatest($1::bigint, (
            SELECT position FROM event_marks
            WHERE indexed_by('event_marks_by_time', position) AND marked_at < $9::timestamptz
            ORDER BY marked_at DESC LIMIT 1))
        AND likely(($4::text IS NULL OR tenant = $4)
            AND ($5::text IS NULL OR environment = $5)
            AND ($6::uuid IS NULL OR lease_id = $6)
            AND ($7::uuid IS NULL OR resource_id = $7)
            AND (cardinality($8::text[]) = 0 OR type = ANY($8))
            AND ($9 IS NULL OR created_at >= $9))
), scope AS (
    -- The empty name stands for the events of no tenant.
    SELECT name FROM (SELECT name FROM tenants UNION ALL SELECT '') known WHERE name = coalesce($4, name)
), found AS (
    SELECT * FROM (SELECT * FROM matching ORDER BY position DESC LIMIT (SELECT $3::bigint)) page
    WHERE $10::text = 'position'

    UNION ALL
    SELECT * FROM (
        SELECT * FROM matching WHERE indexed_by('events_of_tenant', position) AND tenant = $4
        ORDER BY position DESC LIMIT (SELECT $3)) page
    WHERE $10 = 'tenant'

    UNION ALL
    SELECT page.* FROM scope, LATERAL (
        SELECT * FROM matching WHERE indexed_by('events_of_environment', position)
            AND (tenant, environment) = (scope.name, $5)
        ORDER BY position DESC LIMIT (SELECT $3)) page
    WHERE $10 = 'environment'

    UNION ALL
    SELECT page.* FROM scope, (SELECT DISTINCT unnest($8)) wanted (type), LATERAL (
        SELECT * FROM matching WHERE indexed_by('events_of_type', position)
            AND (coalesce(tenant, ''), type) = (scope.name, wanted.type)
        ORDER BY position DESC LIMIT (SELECT $3)) page
    WHERE $10 = 'type'

    UNION ALL
    SELECT * FROM (
        SELECT * FROM matching WHERE indexed_by('events_of_resource', position) AND resource_id = $7
        ORDER BY position DESC LIMIT (SELECT $3)) page
    WHERE $10 = 'resource'

    UNION ALL
    SELECT * FROM (
        SELECT * FROM matching WHERE indexed_by('events_of_lease', position) AND lease_id = $6
        ORDER BY position DESC LIMIT (SELECT $3)) page
    WHERE $10 = 'lease'
)
SELECT position AS "position!", created_at AS "created_at!", type AS "kind!", actor AS "actor!",
    reason AS "reason!", tenant, environment, lease_id AS "lease_id: LeaseId",
    resource_id AS "resource_id: ResourceId", subject
FROM found ORDER BY position DESC LIMIT $3;
