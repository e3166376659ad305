-- Puts the settle times back to what they were before this claim recorded a call.
-- $1 id, $2 token, $3 create_settles_at, $4 stop_settles_at
UPDATE resources SET create_settles_at = $3, stop_settles_at = $4
WHERE id = $1 AND claim = $2;
