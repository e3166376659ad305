-- Records that a replica can take renewals, and an outage if none could for a while. A copy of the
-- database records neither. It also says whether anything is overdue, which spares an idle replica
-- the writes that look for it.
-- $1 the shortest gap that is an outage
WITH deployed AS MATERIALIZED (
    SELECT id AS deployment_id, is_another_database(identity) AS is_unconfirmed FROM deployment
), last AS (
    SELECT heartbeat_at FROM deployment
    WHERE heartbeat_at < now() AND NOT (SELECT is_unconfirmed FROM deployed)
    FOR UPDATE SKIP LOCKED
), beat AS (
    UPDATE deployment SET heartbeat_at = now() WHERE EXISTS (SELECT FROM last)
), outage AS (
    INSERT INTO outages (began_at, ended_at)
    SELECT heartbeat_at, now() FROM last WHERE heartbeat_at < now() - $1::interval
    RETURNING began_at
), logged AS (
    INSERT INTO new_events (type, actor, reason)
    SELECT 'outage_ended', 'system', format(
        'no replica could take a renewal for %s; the leases that were live get a fresh TTL',
        date_trunc('second', now() - began_at))
    FROM outage
)
SELECT deployment_id, is_unconfirmed AS "is_unconfirmed!", EXISTS (SELECT FROM outage) AS "ends_outage!",
    coalesce(least(
        (SELECT expiry_check_at FROM leases
         WHERE indexed_by('expiry_checks', id) AND state <> 'ended' ORDER BY expiry_check_at LIMIT 1),
        (SELECT expires_at FROM resources
         WHERE indexed_by('expiring_resources', id) AND expires_at IS NOT NULL ORDER BY expires_at LIMIT 1)
    ) <= now(), false) AS "has_overdue!"
FROM deployed;
