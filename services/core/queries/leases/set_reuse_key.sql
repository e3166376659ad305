-- Gives an unended lease and its sandbox another reuse key.
-- $1 id, $2 reuse key
WITH l AS (UPDATE leases SET reuse_key = $2 WHERE id = $1 AND ended_at IS NULL RETURNING sandbox_id)
UPDATE resources r SET reuse_key = $2 FROM l WHERE r.id = l.sandbox_id;
