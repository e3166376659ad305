-- $1 id, $2 token, $3 handle
UPDATE resources SET handle = $3 WHERE id = $1 AND claim = $2;
