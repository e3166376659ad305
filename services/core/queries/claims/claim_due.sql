-- Claims the rows of one lane that have been due longest. A row whose claim has lapsed is simply due.
-- A sandbox is not destroyed or stopped while a template is being captured from it, nor a template
-- while a sandbox is being created from it. Claiming a pending cleanup begins an attempt, unless one is open.
-- $1 queue, $2 account, $3 limit, $4 claim TTL
UPDATE resources r SET claim = gen_random_uuid(), due_at = now() + $4::interval,
    attempts = attempts + (state = 'pending_cleanup' AND attempt_started_at IS NULL)::int,
    attempt_started_at = CASE state WHEN 'pending_cleanup' THEN coalesce(attempt_started_at, now()) END
WHERE id = ANY(CASE $1::text
    WHEN 'cleanup' THEN ARRAY(
        SELECT id FROM resources r
        WHERE account_id = $2 AND indexed_by('due_cleanups', r.id) AND r.state IN ('pending_cleanup', 'unconfirmed') AND r.due_at <= now()
            AND (r.state <> 'pending_cleanup' OR (
                SELECT true FROM resources d
                WHERE indexed_by('dependent_resources', d.id) AND d.source_id = r.id AND d.state = 'creating' LIMIT 1
            ) IS NULL)
        ORDER BY due_at LIMIT (SELECT $3::bigint) FOR UPDATE SKIP LOCKED)
    WHEN 'provision' THEN ARRAY(
        SELECT id FROM resources r
        WHERE account_id = $2 AND indexed_by('due_provisions', r.id) AND r.state IN ('creating', 'parking') AND r.due_at <= now()
            AND (r.state <> 'parking' OR (
                SELECT true FROM resources d
                WHERE indexed_by('dependent_resources', d.id) AND d.source_id = r.id AND d.state = 'creating' LIMIT 1
            ) IS NULL)
        ORDER BY due_at LIMIT (SELECT $3::bigint) FOR UPDATE SKIP LOCKED)
    WHEN 'keep_alive' THEN ARRAY(
        SELECT id FROM resources r
        WHERE account_id = $2 AND indexed_by('due_upkeeps', r.id) AND r.state IN ('leased', 'idle') AND r.due_at <= now()
        ORDER BY due_at LIMIT (SELECT $3::bigint) FOR UPDATE SKIP LOCKED)
END)
RETURNING r.id, r.claim AS "token!", r.kind, r.handle, r.provider, r.account_id, r.revision_id, r.pinned_secrets,
    r.state, r.environment_id, r.lease_id, r.source_id, r.label, r.trace_parent, r.requested_deadline,
    r.usable_until, r.stop_settles_at, r.keep_mode, r.attempt_started_at, r.tries, r.create_settles_at,
    now() AS "claimed_at!", NULL::timestamptz AS not_after,
    (SELECT state FROM leases WHERE id = r.lease_id) AS lease_state, r.settings;
