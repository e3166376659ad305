-- Renews each lease, unless it has ended, is at its end of life, or is another tenant's. It skips locked rows.
-- Expiry locks the same row, so one of the two wins whole. The TTL of an acquiring lease has not begun, so only
-- its length changes.
-- $1 ids, $2 tenants, $3 new TTLs
WITH held AS MATERIALIZED (
    SELECT job.id, job.ttl AS new_ttl
    FROM unnest($1::uuid[], $2::text[], $3::interval[]) AS job (id, tenant, ttl), LATERAL (
        SELECT FROM leases
        WHERE id = job.id AND tenant = coalesce(job.tenant, tenant) AND ended_at IS NULL AND max_expires_at > now()
        FOR NO KEY UPDATE SKIP LOCKED) l
), l AS (
    UPDATE leases l SET ttl = coalesce(new_ttl, ttl), expires_at = CASE state
        WHEN 'active' THEN least(now() + coalesce(new_ttl, ttl), max_expires_at)
        ELSE expires_at
    END
    FROM held WHERE l.id = held.id
    RETURNING l.*
)
SELECT l.id, l.tenant, l.environment, l.origin, l.replace_reason, l.holder, l.labels, l.request_id,
    l.request_sha256, l.reuse_key, l.on_expiry, l.ttl, l.state, l.end_reason, l.end_detail, l.error_reason,
    l.created_at, l.expires_at, l.max_expires_at, l.recovered_at, l.ended_at, l.sandbox_id,
    r.handle, r.provider, r.account_id, r.revision_id, r.pinned_secrets, r.source_id AS template_id,
    l.choices, r.settings, r.state_changed_at AS sandbox_changed_at, r.work_dir, r.shell, r.claim, r.trace_parent,
    now() AS "read_at!", (SELECT revision_id FROM environments WHERE id = l.environment_id) AS "current_revision_id: RevisionId"
FROM l JOIN resources r ON r.id = l.sandbox_id;
