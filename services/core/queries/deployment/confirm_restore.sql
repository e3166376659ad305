-- Makes this the deployment's own database, if it is not.
UPDATE deployment SET identity = new_identity() WHERE is_another_database(identity);
