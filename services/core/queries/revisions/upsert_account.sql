-- Finds or adds an account, and schedules its inventory.
-- $1 the id for a new one, $2 provider, $3 name
INSERT INTO accounts (id, provider, name, inventory_due_at) VALUES ($1, $2, $3, now())
ON CONFLICT (provider, name) DO UPDATE SET inventory_due_at = coalesce(accounts.inventory_due_at, now())
RETURNING id;
