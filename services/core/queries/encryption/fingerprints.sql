-- The fingerprints of the encryption keys under which anything is sealed.
SELECT substring(sealed FOR 8) AS "fingerprint!" FROM secret_versions
UNION
SELECT substring(sealed FOR 8) FROM providers, unnest(ARRAY[sealed_token, sealed_client_key]) sealed
WHERE sealed IS NOT NULL;
