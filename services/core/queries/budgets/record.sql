-- An earlier count never replaces a later one.
-- $1 tenant, $2 environment, $3 period, $4 spent, $5 until when that was counted, $6 how long until it is due again
UPDATE budgets SET spent = $4, counted_at = $5, due_at = now() + $6::interval
WHERE tenant = $1 AND environment = $2 AND period = $3 AND counted_at < $5;
