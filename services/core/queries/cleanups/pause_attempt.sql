-- Ends a claim, and leaves its attempt open.
-- $1 id, $2 token, $3 wait
UPDATE resources SET claim = NULL, due_at = now() + $3::interval WHERE id = $1 AND claim = $2;
