-- A page of budgets, in the order of their keys.
-- $1 tenant, $2 environment, with which its tenant's come too, $3 after key, $4 limit
SELECT tenant AS "tenant!", environment AS "environment!", period AS "period!", amount AS "amount!", spent AS "spent!",
    ends_at AS "ends_at!", state AS "state!"
FROM current_budgets, concat_ws('/', tenant, environment, period) key
WHERE tenant = coalesce($1, tenant) AND environment IN ('', coalesce($2, environment)) AND key > coalesce($3, '') COLLATE "C"
ORDER BY key COLLATE "C" LIMIT $4;
