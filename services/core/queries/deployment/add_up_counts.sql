-- Adds the new counts to the others, unless another replica is at it.
WITH moved AS (
    DELETE FROM new_counts
    WHERE indexed_by('new_counts_of_tenant', count) AND (SELECT pg_try_advisory_xact_lock(hashtextextended('counts', 0)))
    RETURNING *
)
INSERT INTO resource_counts AS total
SELECT tenant, environment_id, provider, kind, state, sum(count) FROM moved GROUP BY 1, 2, 3, 4, 5 HAVING sum(count) <> 0
ON CONFLICT ON CONSTRAINT resource_counts_pkey DO UPDATE SET count = total.count + excluded.count;
