-- Usage from $1 to $4. Between $2 and $3 it reads the totals, and outside them their spans.
-- $5 tenant, $6 environment, $7 dimension, $8 whether by tenant, $9 whether by environment, $10 seconds in a step, $11 limit
WITH live AS (
    SELECT * FROM resources
    WHERE indexed_by('resources_in_state', id) AND $5::text IS NULL AND state <= 'pending_cleanup' AND kind = 'sandbox'
    UNION ALL SELECT * FROM resources
    WHERE indexed_by('resources_of_tenant', id) AND tenant = $5 AND state <= 'pending_cleanup' AND kind = 'sandbox'
), unpriced AS (
    SELECT tenant, environment, environment_id, usage_name($7, holder, labels) AS name, phase, cpu, gib, began_at, ended_at
    FROM new_usage
    UNION ALL SELECT coalesce(tenant, ''), coalesce(environment, ''), coalesce(environment_id, '00000000-0000-0000-0000-000000000000'),
        CASE $7 WHEN '' THEN '' ELSE (SELECT usage_name($7, holder, labels) FROM leases WHERE id = lease_id) END,
        usage_phase(state, lease_id), reserved_cpu(state, keep_mode, settings->>'cpu'),
        reserved_gib(state, keep_mode, settings->>'memory'), metered_at, 'infinity'
    FROM live
), spans AS (
    SELECT tenant, environment, name, phase, cpu, gib, per_hour + cpu * per_cpu_hour + gib * per_gib_hour AS cost_per_hour,
        greatest(began_at, since, $1) AS began_at, least(ended_at, until, $4) AS ended_at
    FROM unpriced JOIN prices USING (environment_id)
    UNION ALL SELECT tenant, environment, usage_name($7, holder, labels), phase, cpu, gib, cost_per_hour,
        lower(during * edge), upper(during * edge)
    FROM unnest(ARRAY[tstzrange($1, $2), tstzrange($3, $4)]) edge,
        LATERAL (SELECT * FROM usage_spans WHERE indexed_by('usage_spans_by_time', id) AND during && edge OFFSET 0) span
), merged AS (
    -- Spans that begin in one step and end in another count as that many of their mean. Times are seconds
    -- from the period's end, which keeps them precise.
    SELECT tenant, environment, name, phase, cpu, gib, cost_per_hour, count(*),
        floor(date_part('epoch', began_at) / $10) AS first_step, floor(date_part('epoch', ended_at) / $10) AS last_step,
        avg(date_part('epoch', began_at - $4)) AS began, avg(date_part('epoch', ended_at - $4)) AS ended
    FROM spans WHERE began_at < ended_at AND tenant = coalesce($5, tenant) AND environment = coalesce($6, environment)
    GROUP BY tenant, environment, name, phase, cpu, gib, cost_per_hour, first_step, last_step
), parts AS (
    SELECT tenant, environment, name, phase, step, seconds, seconds * cpu AS cpu_seconds, seconds * gib AS gib_seconds,
        seconds * cost_per_hour / 3600 AS cost
    FROM merged, generate_series(first_step::bigint, last_step::bigint) step,
        LATERAL (SELECT step * $10 - date_part('epoch', $4::timestamptz) AS start) its,
        LATERAL (SELECT count * (least(ended, start + $10) - greatest(began, start)) AS seconds) overlap
    WHERE name IS NOT NULL AND seconds > 0
    UNION ALL SELECT tenant, environment, name, phase, floor(date_part('epoch', bucket) / $10)::bigint,
        seconds, cpu_seconds, gib_seconds, cost
    FROM usage_totals
    WHERE dimension = $7 AND bucket >= $2 AND bucket < $3 AND environment = coalesce($6, environment)
        AND tenant = ANY(CASE WHEN $5 IS NULL THEN ARRAY(SELECT name FROM tenants) || ''::text ELSE ARRAY[$5] END)
)
SELECT CASE WHEN $8 THEN tenant ELSE '' END AS "tenant!", CASE WHEN $9 THEN environment ELSE name END AS "name!",
    step AS "step!",
    array_replace(ARRAY[
        sum(seconds) FILTER (WHERE phase = 'leased'), sum(cpu_seconds) FILTER (WHERE phase = 'leased'),
        sum(gib_seconds) FILTER (WHERE phase = 'leased'), sum(cost) FILTER (WHERE phase = 'leased'),
        sum(seconds) FILTER (WHERE phase = 'idle'), sum(cpu_seconds) FILTER (WHERE phase = 'idle'),
        sum(gib_seconds) FILTER (WHERE phase = 'idle'), sum(cost) FILTER (WHERE phase = 'idle'),
        sum(seconds) FILTER (WHERE phase = 'owed'), sum(cpu_seconds) FILTER (WHERE phase = 'owed'),
        sum(gib_seconds) FILTER (WHERE phase = 'owed'), sum(cost) FILTER (WHERE phase = 'owed')
    ], NULL, 0) AS "amounts!"
FROM parts GROUP BY 1, 2, 3 ORDER BY step, sum(cost) DESC, sum(seconds) DESC, 1, 2 LIMIT $11;
