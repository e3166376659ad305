-- $1 account, $2 error
UPDATE accounts SET inventory_error = $2 WHERE id = $1;
