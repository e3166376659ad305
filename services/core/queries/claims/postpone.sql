-- Ends a claim, and makes the row due again later.
-- $1 id, $2 token, $3 wait, $4 tries, $5 error
UPDATE resources SET claim = NULL, due_at = now() + $3::interval, tries = $4, last_error = $5
WHERE id = $1 AND claim = $2;
