-- A lease with a request id is kept for at least 7 days, so that a repeat of the request finds it.
-- $1 retention, $2 limit
DELETE FROM leases WHERE id = ANY(ARRAY(
    SELECT old.id
    FROM (VALUES (false, $1::interval), (true, greatest($1, interval '7 days'))) kept (has_request, span),
        LATERAL (
            SELECT id FROM leases
            WHERE indexed_by('ended_leases', id) AND state = 'ended'
                AND (request_id IS NOT NULL) = has_request AND ended_at < now() - span
            ORDER BY ended_at LIMIT (SELECT $2::bigint) FOR UPDATE SKIP LOCKED) old));
