-- Every command waits for this, and subscripts start quicker than `unnest` of nine arrays.
-- $1 types, $2 actors, $3 reasons, $4 tenants, $5 environments, $6 leases, $7 sandboxes, $8 programs, $9 ages
INSERT INTO new_events (type, actor, reason, tenant, environment, lease_id, resource_id, subject, created_at)
SELECT ($1::text[])[n], ($2::text[])[n], ($3::text[])[n], ($4::text[])[n], ($5::text[])[n], ($6::uuid[])[n], ($7::uuid[])[n],
    ($8::text[])[n], now() - ($9::interval[])[n]
FROM generate_subscripts($1::text[], 1) n;
