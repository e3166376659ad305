-- $1 after name, $2 limit
SELECT name, endpoints, sealed_token, ca_cert, client_cert, sealed_client_key, allow_plaintext,
    created_at, updated_at
FROM providers WHERE name > coalesce($1, '') ORDER BY name LIMIT $2;
