-- $1 type, $2 actor, $3 reason, $4 tenant, $5 environment, $6 subject
INSERT INTO new_events (type, actor, reason, tenant, environment, subject) VALUES ($1, $2, $3, $4, $5, $6);
