-- Claims a row that this transaction has just added or resumed.
-- $1 id, $2 claim TTL
UPDATE resources r SET claim = gen_random_uuid(), due_at = now() + $2::interval
WHERE id = $1
RETURNING r.id, r.claim AS "token!", r.kind, r.handle, r.provider, r.account_id, r.revision_id, r.pinned_secrets,
    r.state, r.environment_id, r.lease_id, r.source_id, r.label, r.trace_parent, r.requested_deadline,
    r.usable_until, r.stop_settles_at, r.keep_mode, r.attempt_started_at, r.tries, r.create_settles_at,
    now() AS "claimed_at!", NULL::timestamptz AS not_after,
    (SELECT state FROM leases WHERE id = r.lease_id) AS lease_state, r.settings;
