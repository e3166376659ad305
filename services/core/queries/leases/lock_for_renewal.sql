-- $1 id, $2 tenant
SELECT FROM leases WHERE id = $1 AND tenant = coalesce($2, tenant) AND ended_at IS NULL FOR NO KEY UPDATE;
