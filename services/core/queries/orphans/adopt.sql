-- Moves orphans into the ledger, as pending cleanups.
-- $1 this one, or else $2 those known for this long; $3 actor
WITH adopted AS (
    DELETE FROM orphans WHERE id = $1 OR first_seen_at <= now() - $2::interval RETURNING *
)
INSERT INTO resources (id, kind, handle, revision_id, provider, account_id, pinned_secrets,
    state, actor, reason, due_at)
SELECT o.id, o.kind, o.handle, v.id, v.provider, v.account_id, v.pinned_secrets,
    'pending_cleanup', $3, 'it is an orphan', now()
FROM adopted o JOIN revisions v ON v.id = o.revision_id
ON CONFLICT DO NOTHING
RETURNING id, provider, account_id, tries;
