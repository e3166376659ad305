-- Whether any event is still to be put in order, or any count to be added up.
SELECT (SELECT max(id) FROM new_events) IS NOT NULL
    OR (SELECT max(tenant) FROM new_counts WHERE indexed_by('new_counts_of_tenant', count)) IS NOT NULL AS "has_new!";
