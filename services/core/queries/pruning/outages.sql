-- They are kept a year longer, since a TTL that an outage granted can outlast a short retention.
-- $1 retention, $2 limit
DELETE FROM outages WHERE began_at = ANY(ARRAY(
    SELECT began_at FROM outages
    WHERE began_at < now() - $1::interval - interval '1 year' AND ended_at < now() - interval '1 year'
    LIMIT $2));
