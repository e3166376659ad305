-- Prices the oldest new spans, adds them to the totals, and says whether more may wait.
-- $1 the most spans, $2 about how many buckets they may touch, since a long span with many labels touches many
WITH oldest AS (
    SELECT id, 24 * days + (days + 1) * (1 + (SELECT count(*) FROM jsonb_object_keys(labels))) AS buckets
    FROM new_usage, LATERAL (SELECT date_part('epoch', ended_at - began_at) / 86400 AS days) span
    ORDER BY id LIMIT (SELECT $1::bigint)
), moved AS (
    DELETE FROM new_usage WHERE id = ANY(ARRAY(
        SELECT id FROM (SELECT id, sum(buckets) OVER (ORDER BY id) - buckets AS before FROM oldest) counted
        WHERE before < $2::bigint))
    RETURNING *
), spans AS (
    INSERT INTO usage_spans (sandbox_id, tenant, environment, holder, labels, phase, cpu, gib, cost_per_hour, during)
    SELECT sandbox_id, tenant, environment, holder, labels, phase, cpu, gib,
        per_hour + cpu * per_cpu_hour + gib * per_gib_hour, tstzrange(greatest(began_at, since), least(ended_at, until))
    FROM moved m, LATERAL (SELECT * FROM prices WHERE environment_id = m.environment_id AND until > began_at OFFSET 0) price
    WHERE since < ended_at
    RETURNING *
), added AS (
    INSERT INTO usage_totals AS total
    SELECT dimension, tenant, bucket, environment, name, phase,
        sum(seconds), sum(seconds * cpu), sum(seconds * gib), sum(seconds * cost_per_hour) / 3600
    FROM spans,
        LATERAL (
            SELECT '', '', 'hour', interval '1 hour'
            UNION ALL SELECT 'holder', holder, 'day', interval '24 hours' WHERE holder IS NOT NULL
            UNION ALL SELECT 'label:' || key, value, 'day', interval '24 hours' FROM jsonb_each_text(labels)
        ) kept (dimension, name, unit, length),
        generate_series(date_trunc(unit, lower(during), 'UTC'), upper(during), length) bucket,
        date_part('epoch', least(upper(during), bucket + length) - greatest(lower(during), bucket)) seconds
    GROUP BY dimension, tenant, bucket, environment, name, phase
    ON CONFLICT (dimension, tenant, bucket, environment, name, phase) DO UPDATE SET
        seconds = total.seconds + excluded.seconds, cpu_seconds = total.cpu_seconds + excluded.cpu_seconds,
        gib_seconds = total.gib_seconds + excluded.gib_seconds, cost = total.cost + excluded.cost
)
SELECT count(*) < (SELECT count(*) FROM oldest) OR count(*) = $1 AS "has_more!" FROM moved;
