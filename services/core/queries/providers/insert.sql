INSERT INTO providers (name, endpoints, sealed_token, ca_cert, client_cert, sealed_client_key, allow_plaintext)
VALUES ($1, $2, $3, $4, $5, $6, $7)
RETURNING name, endpoints, sealed_token, ca_cert, client_cert, sealed_client_key, allow_plaintext,
    created_at, updated_at;
