-- Keeps a template from being made current.
-- $1 id
SELECT FROM resources WHERE id = $1 FOR NO KEY UPDATE;
