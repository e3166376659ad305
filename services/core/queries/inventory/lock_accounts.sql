-- $1 provider, $2 name, or NULL for all that have none
SELECT id FROM accounts WHERE provider = $1 AND name IS NOT DISTINCT FROM $2 FOR UPDATE;
