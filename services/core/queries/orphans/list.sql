-- A page of orphans, newest first.
-- $1 after id, $2 limit, $3 provider, $4 account
SELECT o.id, o.kind, o.handle, v.provider, v.account_id, o.revision_id, v.pinned_secrets,
    a.name AS account, o.first_seen_at
FROM orphans o JOIN revisions v ON v.id = o.revision_id JOIN accounts a ON a.id = v.account_id
WHERE o.id < coalesce($1::uuid, 'ffffffff-ffff-ffff-ffff-ffffffffffff')
    AND likely(($3::text IS NULL OR v.provider = $3) AND ($4::uuid IS NULL OR v.account_id = $4))
ORDER BY o.id DESC LIMIT (SELECT $2::bigint);
