UPDATE providers SET sealed_token = $2, sealed_client_key = $3 WHERE name = $1;
