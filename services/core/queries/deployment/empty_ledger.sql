TRUNCATE leases, lease_labels, resources, cleanup_attempts, orphans, shares, new_usage, usage_spans, usage_totals;
