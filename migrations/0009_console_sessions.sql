-- A row begins as a sign-in, and gets a new token when that is used.
CREATE TABLE sessions (
    token_sha256 bytea PRIMARY KEY,
    key_id uuid NOT NULL REFERENCES keys,
    is_signed_in boolean NOT NULL DEFAULT false,
    expires_at timestamptz NOT NULL
);
CREATE INDEX sessions_by_key ON sessions (key_id);
