-- Ends leases that this transaction has locked, and keeps their sandboxes for the environment's keep duration.
-- $1 ids, $2 actor, $3 end reason, $4 detail, $5 error reason, $6 the sandboxes' next state, $7 keep mode
WITH l AS (
    UPDATE leases SET state = 'ended', ended_at = now(), actor = $2,
        end_reason = $3, end_detail = $4, error_reason = $5
    WHERE id = ANY($1)
    RETURNING *
)
UPDATE resources r SET state = $6::resource_state, keep_mode = $7::keep_mode, actor = $2,
    reason = 'its lease ended: ' || concat_ws(': ', l.end_reason, l.end_detail),
    claim = NULL, tries = 0, last_error = NULL,
    -- The first keep-alive goes at once, since it revokes the lease's access.
    due_at = CASE WHEN $6::resource_state = 'parking'
        OR $7::keep_mode = 'running' AND r.keep_alive_interval IS NOT NULL THEN now() END,
    expires_at = least(r.usable_until, now() + (
        SELECT current.keep_duration FROM environments e JOIN revisions current ON current.id = e.revision_id
        WHERE e.id = r.environment_id))
FROM l WHERE r.id = l.sandbox_id
RETURNING l.id, l.tenant, l.environment, l.origin, l.replace_reason, l.holder, l.labels, l.request_id,
    l.request_sha256, l.reuse_key, l.on_expiry, l.ttl, l.state, l.end_reason, l.end_detail, l.error_reason,
    l.created_at, l.expires_at, l.max_expires_at, l.recovered_at, l.ended_at, l.sandbox_id,
    r.handle, r.provider, r.account_id, r.revision_id, r.pinned_secrets, r.source_id AS template_id,
    l.choices, r.settings, r.state_changed_at AS sandbox_changed_at, r.work_dir, r.shell, r.claim, r.trace_parent,
    now() AS "read_at!", (SELECT revision_id FROM environments WHERE id = l.environment_id) AS "current_revision_id: RevisionId";
