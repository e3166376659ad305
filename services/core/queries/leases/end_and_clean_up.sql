-- Ends leases, and sends their sandboxes to cleanup. It skips rows that others have locked.
-- $1 ids, $2 actor, $3 end reason, $4 detail, $5 error reason, $6 tenant
WITH locked AS (
    SELECT l.id FROM leases l JOIN resources r ON r.id = l.sandbox_id
    WHERE l.id = ANY($1) AND l.tenant = coalesce($6, l.tenant) AND l.ended_at IS NULL
    FOR UPDATE OF l, r SKIP LOCKED
), l AS (
    UPDATE leases l SET state = 'ended', ended_at = now(), actor = $2,
        end_reason = $3, end_detail = $4, error_reason = $5
    FROM locked WHERE l.id = locked.id
    RETURNING l.*
)
UPDATE resources r SET state = 'pending_cleanup', actor = $2,
    reason = 'its lease ended: ' || concat_ws(': ', l.end_reason, l.end_detail),
    due_at = now(), claim = NULL, tries = 0, last_error = NULL, expires_at = NULL, stuck_at = NULL
FROM l WHERE r.id = l.sandbox_id
RETURNING l.id, l.tenant, l.environment, l.origin, l.replace_reason, l.holder, l.labels, l.request_id,
    l.request_sha256, l.reuse_key, l.on_expiry, l.ttl, l.state, l.end_reason, l.end_detail, l.error_reason,
    l.created_at, l.expires_at, l.max_expires_at, l.recovered_at, l.ended_at, l.sandbox_id,
    r.handle, r.provider, r.account_id, r.revision_id, r.pinned_secrets, r.source_id AS template_id,
    l.choices, r.settings, r.state_changed_at AS sandbox_changed_at, r.work_dir, r.shell, now() AS "read_at!",
    (SELECT revision_id FROM environments WHERE id = l.environment_id) AS "current_revision_id: RevisionId";
