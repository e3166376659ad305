-- Whether any event is still to be put in order, or any count to be added up.
SELECT (SELECT id FROM new_events ORDER BY id LIMIT (SELECT 1)) IS NOT NULL OR (
    SELECT tenant FROM new_counts WHERE indexed_by('new_counts_of_tenant', count) ORDER BY tenant LIMIT (SELECT 1)
) IS NOT NULL AS "has_new!";
