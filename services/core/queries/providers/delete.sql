-- $1 name
DELETE FROM providers WHERE name = $1;
