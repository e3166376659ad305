-- Usage from $1 to $4. Between $2 and $3 it reads the totals, and outside them their spans.
-- `began` and `ended` are in seconds from $4, which keeps them precise.
-- $5 tenant, $6 environment, $7 dimension, $8 whether by tenant, $9 whether by environment, $10 seconds in a step, $11 limit
WITH live AS (
    SELECT * FROM resources
    WHERE indexed_by('resources_in_state', id) AND $5::text IS NULL AND state <= 'pending_cleanup' AND kind = 'sandbox'
    UNION ALL SELECT * FROM resources
    WHERE indexed_by('resources_of_tenant', id) AND tenant = $5 AND state <= 'pending_cleanup' AND kind = 'sandbox'
), open AS (
    -- Sandboxes that are alike, and began in one step at one price, count as that many of their mean.
    SELECT environment_id, min(tenant COLLATE "C") AS tenant, min(environment COLLATE "C") AS environment,
        CASE $7 WHEN '' THEN '' ELSE (SELECT usage_name($7, holder, labels) FROM leases WHERE id = lease_id) END AS name,
        usage_phase(state, lease_id) AS phase, state, keep_mode, settings->>'cpu' AS cpu, settings->>'memory' AS memory,
        count(*), min(began_at) AS began_at, avg(date_part('epoch', began_at - $4::timestamptz)) AS began
    FROM live, LATERAL (SELECT greatest(metered_at, $1) AS began_at) clipped
    WHERE began_at < $4
    GROUP BY 1, 4, 5, 6, 7, 8, 9, floor(date_part('epoch', began_at) / $10),
        width_bucket(began_at, ARRAY(SELECT since FROM prices WHERE since > $1 ORDER BY since))
), unpriced AS (
    SELECT coalesce(tenant, '') AS tenant, coalesce(environment, '') AS environment, name, phase,
        coalesce(environment_id, '00000000-0000-0000-0000-000000000000') AS environment_id, count,
        reserved_cpu(state, keep_mode, cpu) AS cpu, reserved_gib(state, keep_mode, memory) AS gib, began_at, began, 0 AS ended
    FROM open
    UNION ALL SELECT tenant, environment, usage_name($7, holder, labels), phase, environment_id, 1, cpu, gib,
        began_at, date_part('epoch', greatest(began_at, $1) - $4), date_part('epoch', ended_at - $4)
    FROM new_usage
), spans AS (
    SELECT tenant, environment, name, phase, count, cpu, gib, per_hour + cpu * per_cpu_hour + gib * per_gib_hour AS cost_per_hour,
        greatest(began, date_part('epoch', greatest(since, $1) - $4)) AS began,
        least(ended, date_part('epoch', least(until, $4) - $4)) AS ended
    FROM unpriced u, LATERAL (SELECT * FROM prices WHERE environment_id = u.environment_id AND until > began_at OFFSET 0) price
    UNION ALL SELECT tenant, environment, usage_name($7, holder, labels), phase, 1, cpu, gib, cost_per_hour,
        date_part('epoch', lower(during * edge) - $4), date_part('epoch', upper(during * edge) - $4)
    FROM unnest(ARRAY[tstzrange($1, $2), tstzrange($3, $4)]) edge,
        LATERAL (SELECT * FROM usage_spans WHERE indexed_by('usage_spans_by_time', id) AND during && edge OFFSET 0) span
), pieces AS MATERIALIZED (
    SELECT tenant, environment, name, phase, step, count * length AS seconds, cpu, gib, cost_per_hour
    FROM spans, LATERAL (SELECT date_part('epoch', $4) AS zero) time,
        generate_series(floor((zero + began) / $10)::bigint, floor((zero + ended) / $10)::bigint) step,
        LATERAL (SELECT least(ended, (step + 1) * $10 - zero) - greatest(began, step * $10 - zero) AS length) overlap
    -- Less than half a microsecond is rounding.
    WHERE name IS NOT NULL AND began < ended AND length > 5e-7 AND tenant = coalesce($5, tenant) AND environment = coalesce($6, environment)
), parts AS NOT MATERIALIZED (
    SELECT CASE WHEN $9 THEN environment ELSE name END COLLATE "C" AS name, CASE WHEN $8 THEN tenant ELSE '' END COLLATE "C" AS tenant,
        step, phase, seconds, cpu_seconds, gib_seconds, cost
    FROM (
        SELECT tenant, environment, name, phase, step, seconds, seconds * cpu AS cpu_seconds, seconds * gib AS gib_seconds,
            seconds * cost_per_hour / 3600 AS cost
        FROM pieces
        UNION ALL SELECT tenant, environment, name, phase, floor(date_part('epoch', bucket) / $10)::bigint,
            seconds, cpu_seconds, gib_seconds, cost
        FROM usage_totals
        WHERE dimension = $7 AND bucket >= $2 AND bucket < $3 AND environment = coalesce($6, environment)
            AND tenant = ANY(CASE WHEN $5 IS NULL THEN ARRAY(SELECT name FROM tenants) || ''::text ELSE ARRAY[$5] END)
    ) both_kinds
), chosen AS MATERIALIZED (
    -- There can be a name for every lease. To choose among them first, by two sums and not twelve, is quicker.
    SELECT name FROM parts GROUP BY name, tenant ORDER BY sum(cost) DESC, sum(seconds) DESC, name LIMIT $11
)
SELECT tenant AS "tenant!", name AS "name!", step AS "step!",
    array_replace(ARRAY[
        sum(seconds) FILTER (WHERE phase = 'leased'), sum(cpu_seconds) FILTER (WHERE phase = 'leased'),
        sum(gib_seconds) FILTER (WHERE phase = 'leased'), sum(cost) FILTER (WHERE phase = 'leased'),
        sum(seconds) FILTER (WHERE phase = 'idle'), sum(cpu_seconds) FILTER (WHERE phase = 'idle'),
        sum(gib_seconds) FILTER (WHERE phase = 'idle'), sum(cost) FILTER (WHERE phase = 'idle'),
        sum(seconds) FILTER (WHERE phase = 'owed'), sum(cpu_seconds) FILTER (WHERE phase = 'owed'),
        sum(gib_seconds) FILTER (WHERE phase = 'owed'), sum(cost) FILTER (WHERE phase = 'owed')
    ], NULL, 0) AS "amounts!"
FROM parts WHERE $7 = '' OR name IN (TABLE chosen)
GROUP BY name, tenant, step ORDER BY step DESC, sum(cost) DESC, sum(seconds) DESC, name, tenant LIMIT $11;
