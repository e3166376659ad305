-- $1 id, $2 token
UPDATE resources SET state = 'destroyed', actor = 'system', reason = 'no late create landed',
    claim = NULL, due_at = NULL, tries = 0, last_error = NULL, create_settles_at = NULL
WHERE id = $1 AND claim = $2;
