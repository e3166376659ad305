UPDATE secret_versions SET sealed = $2 WHERE id = $1;
