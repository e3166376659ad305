-- Keeps a provider from being deleted.
-- $1 name
SELECT FROM providers WHERE name = $1 FOR KEY SHARE;
