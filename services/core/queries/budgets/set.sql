-- It writes nothing if there is no such environment, and keeps that from being deleted meanwhile.
-- $1 tenant, $2 environment, $3 period, $4 amount, $5 actor
WITH set AS (
    INSERT INTO budgets (tenant, environment, period, amount) SELECT $1, $2, $3, $4
    WHERE $2::text = '' OR EXISTS (SELECT FROM environments WHERE tenant = $1 AND name = $2 AND state <> 'deleted' FOR SHARE)
    ON CONFLICT (tenant, environment, period) DO UPDATE SET amount = $4
    RETURNING *
)
INSERT INTO new_events (type, actor, reason, tenant, environment, subject)
SELECT 'budget_set', $5, amount::text, tenant, nullif(environment, ''), period::text FROM set;
