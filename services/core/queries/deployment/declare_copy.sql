-- Makes this a new deployment, if the database is a copy.
UPDATE deployment SET id = gen_random_uuid(), identity = new_identity() WHERE is_another_database(identity);
