-- It writes nothing while creates keep succeeding.
-- $1 environment, $2 failures in a row, $3 the wait until the next refill
UPDATE environments SET pool_failures = $2, pool_due_at = now() + $3::interval
WHERE id = $1 AND pool_failures + $2 > 0;
