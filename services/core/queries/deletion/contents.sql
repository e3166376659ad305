-- What an environment holds, by group, with the first 100 ids of each. One statement, so one snapshot.
-- $1 environment
SELECT name AS "name!", count(*) AS "count!", (array_agg(id::text ORDER BY id))[:100] AS "ids!"
FROM (
    SELECT 'protected', e.id FROM environments e JOIN revisions v ON v.id = e.revision_id
    WHERE e.id = $1 AND v.protected

    UNION ALL
    SELECT DISTINCT 'templates_in_use', v.template_id
    FROM environments e JOIN revisions v ON v.id = e.revision_id
    WHERE e.tenant = (SELECT tenant FROM environments WHERE id = $1) AND e.id <> $1 AND e.state = 'active'
        AND (SELECT environment_id FROM resources WHERE id = v.template_id) = $1

    UNION ALL
    SELECT 'leases', id FROM leases
    WHERE indexed_by('leases_of_environment', id) AND environment_id = $1 AND state < 'ended'

    UNION ALL
    SELECT CASE
        WHEN kind = 'template' THEN 'templates'
        WHEN state = 'pending_cleanup' THEN 'pending_cleanups'
        WHEN lease_id IS NULL THEN 'pool'
        WHEN state IN ('parking', 'idle') THEN 'kept'
        ELSE 'leased'
    END, id FROM resources
    WHERE indexed_by('resources_of_environment', id) AND environment_id = $1 AND state <= 'pending_cleanup'
) held (name, id)
GROUP BY name;
