-- $1 id, $2 environment
SELECT state, account_id FROM resources WHERE id = $1 AND kind = 'template' AND environment_id = $2;
