-- Takes the budget that has been due the longest, so that one replica counts it.
-- $1 how long until it is due again if that one dies
UPDATE budgets SET due_at = now() + $1::interval WHERE (tenant, environment, period) = (
    SELECT tenant, environment, period FROM budgets WHERE due_at <= now() ORDER BY due_at LIMIT 1 FOR UPDATE SKIP LOCKED)
RETURNING tenant, environment, period;
