-- $1 ids
SELECT id, version FROM resources WHERE id = ANY($1);
