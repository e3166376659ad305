-- One refill at a time, or two replicas would both fill the same shortfall.
-- $1 environment
SELECT pg_try_advisory_xact_lock(hashtextextended($1::uuid::text, 1)) AS "locked!";
