-- Gives each environment that has a warm pool or a template a new revision without them.
WITH revised AS (
    INSERT INTO revisions
    SELECT (jsonb_populate_record(v, jsonb_build_object(
        'id', gen_random_uuid(), 'number', v.number + 1, 'generation', v.generation + 1,
        'warm_pool_size', 0, 'template_id', NULL, 'created_at', now()))).*
    FROM environments e JOIN revisions v ON v.id = e.revision_id
    WHERE e.state <> 'deleted' AND (v.warm_pool_size > 0 OR v.template_id IS NOT NULL)
    RETURNING id, environment_id
)
UPDATE environments e SET revision_id = revised.id FROM revised WHERE e.id = revised.environment_id;
