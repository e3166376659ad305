-- The providers that have something sealed under another key.
-- $1 fingerprint, $2 limit
SELECT name, sealed_token, sealed_client_key FROM providers
WHERE substring(sealed_token FOR 8) <> $1 OR substring(sealed_client_key FOR 8) <> $1
ORDER BY name LIMIT $2 FOR NO KEY UPDATE;
