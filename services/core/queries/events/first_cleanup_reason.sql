-- $1 template
SELECT reason FROM events
WHERE indexed_by('events_of_resource', position) AND resource_id = $1 AND type = 'template_pending_cleanup'
ORDER BY position LIMIT 1;
