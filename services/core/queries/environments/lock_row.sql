-- Keeps edits and deletes out, whatever the environment's state.
-- $1 id
SELECT FROM environments WHERE id = $1 FOR SHARE;
