-- If there is anything to add up: makes replicas take turns at it, and keeps changes of price out meanwhile.
SELECT pg_try_advisory_xact_lock(hashtextextended('usage', 0)) AS "is_locked!" WHERE (SELECT max(id) FROM new_usage) IS NOT NULL;
