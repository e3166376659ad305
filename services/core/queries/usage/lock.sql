-- Makes replicas take turns at adding up, and keeps changes of price out meanwhile.
SELECT pg_try_advisory_xact_lock(hashtextextended('usage', 0)) AS "is_locked!";
