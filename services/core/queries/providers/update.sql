UPDATE providers SET endpoints = $2, sealed_token = $3, ca_cert = $4, client_cert = $5,
    sealed_client_key = $6, allow_plaintext = $7, updated_at = now()
WHERE name = $1
RETURNING name, endpoints, sealed_token, ca_cert, client_cert, sealed_client_key, allow_plaintext,
    created_at, updated_at;
