-- For each account, which of its queues have a row that `claim_due.sql` would claim.
SELECT a.id, a.provider,
    (
        SELECT true FROM resources r
        WHERE account_id = a.id AND indexed_by('due_cleanups', r.id) AND r.state IN ('pending_cleanup', 'unconfirmed') AND r.due_at <= now()
            AND (r.state <> 'pending_cleanup' OR (
                SELECT true FROM resources d
                WHERE indexed_by('dependent_resources', d.id) AND d.source_id = r.id AND d.state = 'creating' LIMIT 1
            ) IS NULL)
        ORDER BY due_at LIMIT 1
    ) IS NOT NULL AS "cleanup!",
    (
        SELECT true FROM resources r
        WHERE account_id = a.id AND indexed_by('due_provisions', r.id) AND r.state IN ('creating', 'parking') AND r.due_at <= now()
            AND (r.state <> 'parking' OR (
                SELECT true FROM resources d
                WHERE indexed_by('dependent_resources', d.id) AND d.source_id = r.id AND d.state = 'creating' LIMIT 1
            ) IS NULL)
        ORDER BY due_at LIMIT 1
    ) IS NOT NULL AS "provision!",
    (
        SELECT true FROM resources r
        WHERE account_id = a.id AND indexed_by('due_upkeeps', r.id) AND r.state IN ('leased', 'idle') AND r.due_at <= now()
        ORDER BY due_at LIMIT 1
    ) IS NOT NULL AS "keep_alive!"
FROM accounts a;
