-- The row, if a retry that names it can take it up. An abandoned one starts its count of failures anew.
-- $1 tenant, $2 id
SELECT id, provider, account_id, CASE state WHEN 'abandoned' THEN 0 ELSE tries END AS "tries!"
FROM resources
WHERE ($1::text IS NULL OR tenant = $1) AND id = $2 AND state IN ('pending_cleanup', 'abandoned');
