-- Makes a running sandbox due at its next keep-alive, if it needs any.
-- $1 id, $2 token
UPDATE resources SET claim = NULL, due_at = now() + keep_alive_interval, tries = 0, last_error = NULL
WHERE id = $1 AND claim = $2;
