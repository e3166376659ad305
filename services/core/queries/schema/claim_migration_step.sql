-- Takes the next step, unless another replica is running it or it must wait for old replicas to stop.
-- $1 the application name under which steps run
UPDATE migration_steps SET begun_at = now()
WHERE position = (SELECT min(position) FROM migration_steps)
    AND (begun_at IS NULL OR begun_at < now() - interval '10 seconds')
    AND NOT (waits_for_old_replicas AND has_old_replicas())
    AND NOT EXISTS (
        SELECT FROM pg_stat_activity
        WHERE datname = current_database() AND application_name = $1 AND state = 'active')
RETURNING position, subject, statement;
