-- $1 name
SELECT name, endpoints, sealed_token, ca_cert, client_cert, sealed_client_key, allow_plaintext,
    created_at, updated_at
FROM providers WHERE name = $1;
