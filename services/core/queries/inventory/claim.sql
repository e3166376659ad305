-- Takes a due inventory, by scheduling the next.
-- $1 account, $2 interval
UPDATE accounts SET inventory_due_at = now() + $2::interval WHERE id = $1 AND inventory_due_at <= now();
