-- The sandboxes with a reuse key that the current generation would make differently.
-- $1 environment, $2 generation
SELECT count(*) AS "count!" FROM resources
WHERE indexed_by('one_sandbox_per_reuse_key', id) AND environment_id = $1
    AND state IN ('creating', 'leased', 'parking', 'idle') AND reuse_key IS NOT NULL
    AND revision_id NOT IN (SELECT id FROM revisions WHERE environment_id = $1 AND generation = $2);
