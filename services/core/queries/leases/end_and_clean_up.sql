-- Ends leases, and sends their sandboxes to cleanup. It skips rows that others have locked.
-- In some accounts it also claims each cleanup, as `claim_due.sql` would, unless a create may still land.
-- $1 ids, $2 actor, $3 end reason, $4 detail, $5 error reason, $6 tenant, $7 those accounts, $8 claim TTL
WITH locked AS MATERIALIZED (
    SELECT l.id, r.account_id = ANY($7) AND r.create_settles_at IS NULL AS may_claim
    FROM leases l JOIN resources r ON r.id = l.sandbox_id
    WHERE l.id = ANY($1) AND l.tenant = coalesce($6, l.tenant) AND l.ended_at IS NULL
    FOR UPDATE OF l, r SKIP LOCKED
), l AS (
    UPDATE leases l SET state = 'ended', ended_at = now(), actor = $2,
        end_reason = $3, end_detail = $4, error_reason = $5
    FROM locked WHERE l.id = locked.id
    RETURNING l.*, may_claim AND NOT has_dependent(sandbox_id) AS claims
)
UPDATE resources r SET state = 'pending_cleanup', actor = $2,
    reason = 'its lease ended: ' || concat_ws(': ', l.end_reason, l.end_detail),
    claim = CASE WHEN claims THEN gen_random_uuid() END, due_at = CASE WHEN claims THEN now() + $8::interval ELSE now() END,
    attempts = attempts + claims::int, attempt_started_at = CASE WHEN claims THEN now() END,
    tries = 0, last_error = NULL, expires_at = NULL, stuck_at = NULL
FROM l WHERE r.id = l.sandbox_id
RETURNING l.id, l.tenant, l.environment, l.origin, l.replace_reason, l.holder, l.labels, l.request_id,
    l.request_sha256, l.reuse_key, l.on_expiry, l.ttl, l.state, l.end_reason, l.end_detail, l.error_reason,
    l.created_at, l.expires_at, l.max_expires_at, l.recovered_at, l.ended_at, l.sandbox_id,
    r.handle, r.provider, r.account_id, r.revision_id, r.pinned_secrets, r.source_id AS template_id,
    l.choices, r.settings, r.state_changed_at AS sandbox_changed_at, r.work_dir, r.shell, r.claim, r.trace_parent,
    now() AS "read_at!", (SELECT revision_id FROM environments WHERE id = l.environment_id) AS "current_revision_id: RevisionId";
