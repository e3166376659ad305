-- $1 id, $2 revision
UPDATE environments SET revision_id = $2, pool_due_at = now(), pool_failures = 0 WHERE id = $1;
