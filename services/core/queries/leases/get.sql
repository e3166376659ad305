-- $1 ids
SELECT l.id, l.tenant, l.environment, l.origin, l.replace_reason, l.holder, l.labels, l.request_id,
    l.request_sha256, l.reuse_key, l.on_expiry, l.ttl, l.state, l.end_reason, l.end_detail, l.error_reason,
    l.created_at, l.expires_at, l.max_expires_at, l.recovered_at, l.ended_at, l.sandbox_id,
    r.handle, r.provider, r.account_id, r.revision_id, r.pinned_secrets, r.source_id AS template_id,
    l.choices, r.settings, r.state_changed_at AS sandbox_changed_at, r.work_dir, r.shell, r.claim, r.trace_parent,
    now() AS "read_at!", (SELECT revision_id FROM environments WHERE id = l.environment_id) AS "current_revision_id: RevisionId"
FROM leases l JOIN resources r ON r.id = l.sandbox_id
WHERE l.id = ANY($1);
