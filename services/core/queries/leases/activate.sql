-- Makes leases active, now that their sandboxes are ready. It skips locked rows.
-- A fork's child that has yet to get its files stays acquiring, and its sandbox is not due.
-- $1 sandboxes, $2 tokens, $3 leases, $4 until when earlier creates can land; then what each create
-- answered, or NULL for a resume: $5 handles, $6 work_dirs, $7 shells, $8 hard deadlines, $9 usable_untils
WITH job AS MATERIALIZED (
    SELECT job.*, held.*
    FROM unnest($1::uuid[], $2::uuid[], $3::uuid[], $4::timestamptz[],
            $5::text[], $6::text[], $7::text[], $8::timestamptz[], $9::timestamptz[]
        ) AS job (id, claim, lease_id, settles_at, handle, work_dir, shell, hard_deadline, usable_until),
        LATERAL (
            SELECT l.choices @> '{"fork": {"by_copy": true}}' AS awaits_files FROM leases l, resources r
            WHERE l.id = job.lease_id AND l.state = 'acquiring' AND r.id = job.id AND r.claim = job.claim
            FOR NO KEY UPDATE OF l, r SKIP LOCKED) held
), r AS (
    UPDATE resources r SET state = 'leased', actor = 'system', reason = 'it is ready',
        claim = NULL, tries = 0, last_error = NULL, due_at = CASE WHEN NOT awaits_files THEN now() + keep_alive_interval END,
        create_settles_at = job.settles_at, handle = coalesce(job.handle, r.handle),
        work_dir = coalesce(job.work_dir, r.work_dir), shell = coalesce(job.shell, r.shell),
        hard_deadline = coalesce(job.hard_deadline, r.hard_deadline),
        usable_until = coalesce(job.usable_until, r.usable_until)
    FROM job WHERE r.id = job.id
    RETURNING r.*, awaits_files
)
UPDATE leases l SET state = CASE WHEN awaits_files THEN l.state ELSE 'active' END, actor = 'system',
    max_expires_at = usable_until, expiry_check_at = least(now() + ttl, usable_until),
    expires_at = least(CASE WHEN awaits_files THEN l.expires_at ELSE now() + ttl END, usable_until)
-- The sort puts the sandboxes' events first.
FROM (SELECT * FROM r ORDER BY id) r WHERE l.id = r.lease_id
RETURNING l.id, l.tenant, l.environment, l.origin, l.replace_reason, l.holder, l.labels, l.request_id,
    l.request_sha256, l.reuse_key, l.on_expiry, l.ttl, l.state, l.end_reason, l.end_detail, l.error_reason,
    l.created_at, l.expires_at, l.max_expires_at, l.recovered_at, l.ended_at, l.sandbox_id,
    r.handle, r.provider, r.account_id, r.revision_id, r.pinned_secrets, r.source_id AS template_id,
    l.choices, r.settings, r.state_changed_at AS sandbox_changed_at, r.work_dir, r.shell, r.claim, r.trace_parent,
    now() AS "read_at!", (SELECT revision_id FROM environments WHERE id = l.environment_id) AS "current_revision_id: RevisionId";
