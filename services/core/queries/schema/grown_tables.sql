-- The quoted names of the tables that have doubled since they were last analyzed.
SELECT oid::regclass::text AS "name!" FROM pg_class
WHERE oid = ANY('{leases, lease_labels, resources, cleanup_attempts, orphans, events, new_events, event_marks,
        environments, revisions, accounts, keys, queued_acquires, previews, detached_commands, sleepers, shares,
        prices, new_usage, usage_totals, usage_spans, budgets, sessions, resource_counts, new_counts}'::regclass[])
    AND pg_relation_size(oid) / current_setting('block_size')::int > 2 * greatest(relpages, 10);
