-- Deleted environments whose revisions no resource, orphan or inventory needs.
-- $1 retention, $2 limit
DELETE FROM environments WHERE id = ANY(ARRAY(
    SELECT id FROM environments e
    WHERE state = 'deleted' AND deleted_at < now() - $1::interval AND NOT EXISTS (
        SELECT FROM revisions v JOIN accounts a ON a.id = v.account_id
        WHERE v.environment_id = e.id AND (
            (SELECT true FROM resources WHERE revision_id = v.id LIMIT 1) IS NOT NULL
            OR EXISTS (SELECT FROM orphans WHERE revision_id = v.id)
            OR a.inventory_due_at IS NOT NULL
                AND NOT EXISTS (SELECT FROM revisions WHERE account_id = a.id AND id > v.id)))
    LIMIT $2 FOR UPDATE SKIP LOCKED));
