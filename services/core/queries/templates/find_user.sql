-- An environment whose current template this is.
-- $1 id, $2 tenant
SELECT e.name FROM environments e JOIN revisions v ON v.id = e.revision_id
WHERE e.tenant = $2 AND e.state = 'active' AND v.template_id = $1
LIMIT 1;
