-- $1 retention, $2 limit, $3 the retention of leases that have a request id
DELETE FROM leases WHERE id = ANY(ARRAY(
    SELECT old.id
    FROM (VALUES (false, $1::interval), (true, $3::interval)) kept (has_request, span),
        LATERAL (
            SELECT id FROM leases
            WHERE indexed_by('ended_leases', id) AND state = 'ended'
                AND (request_id IS NOT NULL) = has_request AND ended_at < now() - span
                -- A sandbox is resumed by its last lease, and its usage counts for that one's holder.
                AND NOT coalesce((SELECT lease_id = leases.id AND state < 'destroyed' FROM resources WHERE id = sandbox_id), false)
            ORDER BY ended_at LIMIT (SELECT $2::bigint) FOR UPDATE SKIP LOCKED) old));
