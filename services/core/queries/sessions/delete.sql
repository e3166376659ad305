-- $1 the token's hash
WITH ended AS (DELETE FROM sessions WHERE token_sha256 = $1 RETURNING key_id)
INSERT INTO new_events (type, actor, tenant, subject)
SELECT 'session_ended', 'key:' || id, tenant, id::text FROM keys WHERE id = (SELECT key_id FROM ended);
