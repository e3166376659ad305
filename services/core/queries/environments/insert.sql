-- $1 id, $2 tenant, $3 name, $4 revision
INSERT INTO environments (id, tenant, name, revision_id) VALUES ($1, $2, $3, $4);
