-- Records a create or a capture before it is sent, and returns its `not_after`.
-- $1 id, $2 token, $3 claim TTL, $4 settle window
UPDATE resources SET due_at = now() + $3::interval, tries = tries + 1,
    create_settles_at = greatest(create_settles_at, now() + $3 + $4::interval)
WHERE id = $1 AND claim = $2
RETURNING due_at AS "not_after!";
