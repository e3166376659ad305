-- One row for each provider that is registered or has unfinished resources. Orphans and the inventory
-- belong to no tenant, so they show only without one.
-- $1 tenant
WITH not_destroyed AS NOT MATERIALIZED (
    SELECT * FROM resources WHERE state < 'destroyed'
    UNION ALL SELECT * FROM resources WHERE state > 'destroyed'
), counted AS (
    SELECT provider, state, stuck_at, state_changed_at, last_error FROM not_destroyed
    WHERE indexed_by('resources_in_state', id) AND $1::text IS NULL
    UNION ALL SELECT provider, state, stuck_at, state_changed_at, last_error FROM not_destroyed
    WHERE indexed_by('resources_of_tenant', id) AND tenant = $1
    UNION ALL SELECT name, NULL, NULL, NULL, NULL FROM providers
)
SELECT provider AS "provider!", now() AS "read_at!",
    count(*) FILTER (WHERE state = 'creating') AS "creating!",
    count(*) FILTER (WHERE state = 'leased') AS "leased!",
    count(*) FILTER (WHERE state IN ('parking', 'idle')) AS "idle!",
    count(*) FILTER (WHERE state = 'pending_cleanup') AS "pending_cleanup!",
    count(*) FILTER (WHERE state = 'pending_cleanup' AND stuck_at IS NOT NULL) AS "stuck!",
    count(*) FILTER (WHERE state = 'unconfirmed') AS "unconfirmed!",
    count(*) FILTER (WHERE state = 'abandoned') AS "abandoned!",
    min(state_changed_at) FILTER (WHERE state = 'pending_cleanup') AS oldest_pending_at,
    (array_agg(last_error ORDER BY state_changed_at)
        FILTER (WHERE state = 'pending_cleanup' AND last_error IS NOT NULL))[1] AS cleanup_error,
    (SELECT count(*) FROM orphans o JOIN revisions v ON v.id = o.revision_id
     WHERE v.provider = counted.provider AND $1 IS NULL) AS "orphans!",
    (SELECT min(inventory_error) FROM accounts
     WHERE provider = counted.provider AND $1 IS NULL) AS inventory_error
FROM counted GROUP BY provider ORDER BY provider;
