-- Moves rows to the head of their queue, unless they are under a live claim. Returns those that it moved.
-- $1 ids, $2 actor, $3 reason
WITH moved AS (
    UPDATE resources SET state = 'pending_cleanup', due_at = 'epoch', claim = NULL,
        actor = CASE state WHEN 'abandoned' THEN $2 ELSE actor END,
        reason = CASE state WHEN 'abandoned' THEN $3 ELSE reason END,
        tries = CASE state WHEN 'abandoned' THEN 0 ELSE tries END
    WHERE id = ANY(ARRAY(
        SELECT id FROM resources
        WHERE id = ANY($1) AND state IN ('pending_cleanup', 'abandoned') AND (claim IS NULL OR due_at <= now())
        ORDER BY id FOR UPDATE))
    RETURNING *
), logged AS (
    INSERT INTO new_events (type, actor, reason, tenant, environment, lease_id, resource_id, subject)
    SELECT 'cleanup_retried', $2, $3, tenant, environment, lease_id, id, provider FROM moved
)
SELECT id FROM moved;
