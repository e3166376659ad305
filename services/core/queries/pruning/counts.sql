-- Counts of nothing, unless a replica is adding to them.
DELETE FROM resource_counts WHERE count = 0 AND (SELECT pg_try_advisory_xact_lock(hashtextextended('counts', 0)));
