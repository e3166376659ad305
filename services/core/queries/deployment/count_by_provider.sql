-- One row for each provider that is registered or has unfinished resources. Orphans and the inventory
-- belong to no tenant, so they show only without one.
-- $1 tenant
WITH counted AS (
    SELECT provider, sum(count) FILTER (WHERE state = 'creating') AS creating,
        sum(count) FILTER (WHERE state = 'leased') AS leased, sum(count) FILTER (WHERE state IN ('parking', 'idle')) AS idle,
        sum(count) FILTER (WHERE state = 'pending_cleanup') AS pending_cleanup,
        sum(count) FILTER (WHERE state = 'unconfirmed') AS unconfirmed, sum(count) FILTER (WHERE state = 'abandoned') AS abandoned
    FROM (
        SELECT provider, state, count FROM counted_resources WHERE $1::text IS NULL
        UNION ALL SELECT provider, state, count FROM counted_resources WHERE tenant = $1
        UNION ALL SELECT name, NULL, 1 FROM providers
    ) known
    GROUP BY provider HAVING sum(count) > 0
), pending AS (
    SELECT provider, count(stuck_at) AS stuck, min(state_changed_at) AS oldest_pending_at,
        (array_agg(last_error ORDER BY state_changed_at) FILTER (WHERE last_error IS NOT NULL))[1] AS cleanup_error
    FROM (
        SELECT * FROM resources WHERE indexed_by('resources_in_state', id) AND $1 IS NULL AND state = 'pending_cleanup'
        UNION ALL SELECT * FROM resources WHERE indexed_by('resources_of_tenant', id) AND tenant = $1 AND state = 'pending_cleanup'
    ) owed
    GROUP BY provider
)
SELECT provider AS "provider!", now() AS "read_at!",
    coalesce(creating, 0)::bigint AS "creating!", coalesce(leased, 0)::bigint AS "leased!", coalesce(idle, 0)::bigint AS "idle!",
    coalesce(pending_cleanup, 0)::bigint AS "pending_cleanup!", coalesce(stuck, 0) AS "stuck!",
    coalesce(unconfirmed, 0)::bigint AS "unconfirmed!", coalesce(abandoned, 0)::bigint AS "abandoned!",
    oldest_pending_at, cleanup_error,
    (SELECT count(*) FROM orphans o JOIN revisions v ON v.id = o.revision_id
     WHERE v.provider = counted.provider AND $1 IS NULL) AS "orphans!",
    (SELECT min(inventory_error) FROM accounts
     WHERE provider = counted.provider AND $1 IS NULL) AS inventory_error
FROM counted LEFT JOIN pending USING (provider) ORDER BY provider;
