-- $1 environment
UPDATE environments SET state = 'deleting' WHERE id = $1;
