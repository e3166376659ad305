-- $1 environment
SELECT count(*) AS "size!", count(*) FILTER (WHERE state = 'creating') AS "creating!",
    (SELECT pool_due_at <= clock_timestamp() FROM environments WHERE id = $1) AS "is_due!"
FROM resources
WHERE indexed_by('pooled_sandboxes', id) AND state IN ('creating', 'idle') AND kind = 'sandbox' AND lease_id IS NULL
    AND environment_id = $1;
