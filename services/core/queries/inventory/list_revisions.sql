-- The revisions with which to list an account: those that are current, and its newest.
-- $1 account
SELECT v.id FROM revisions v JOIN environments e ON e.id = v.environment_id
WHERE v.account_id = $1 AND (e.revision_id = v.id AND e.state <> 'deleted'
    OR NOT EXISTS (SELECT FROM revisions WHERE account_id = $1 AND id > v.id))
ORDER BY v.id DESC LIMIT 5;
