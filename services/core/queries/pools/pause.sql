-- $1 environment, $2 for how long
UPDATE environments SET pool_due_at = greatest(pool_due_at, now() + $2::interval) WHERE id = $1;
