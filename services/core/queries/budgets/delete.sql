-- $1 tenant, $2 environment, $3 period, $4 actor
WITH deleted AS (DELETE FROM budgets WHERE tenant = $1 AND environment = $2 AND period = $3 RETURNING *)
INSERT INTO new_events (type, actor, tenant, environment, subject)
SELECT 'budget_deleted', $4, tenant, nullif(environment, ''), period::text FROM deleted;
