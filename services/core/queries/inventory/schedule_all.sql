-- $1 provider
UPDATE accounts a SET inventory_due_at = now()
WHERE inventory_due_at IS NULL AND provider = coalesce($1, provider)
    AND provider IN (SELECT name FROM providers)
    AND EXISTS (SELECT FROM revisions WHERE account_id = a.id);
