-- The accounts that have an inventory scheduled.
-- $1 provider, $2 whether only those that are due
SELECT id, provider, name, now() AS "read_at!" FROM accounts
WHERE provider = coalesce($1, provider) AND inventory_due_at <= CASE WHEN $2 THEN now() ELSE 'infinity' END
ORDER BY provider, name;
