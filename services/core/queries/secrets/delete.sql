DELETE FROM secrets WHERE tenant = $1 AND name = $2;
