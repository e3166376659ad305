TRUNCATE leases, lease_labels, resources, resource_counts, new_counts, cleanup_attempts, orphans, shares, new_usage, usage_spans, usage_totals;
