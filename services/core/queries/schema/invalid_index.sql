-- The index's quoted name, if a build that was cut short has left it unusable.
-- $1 name
SELECT indexrelid::regclass::text AS "name!" FROM pg_index WHERE indexrelid = to_regclass($1) AND NOT indisvalid;
