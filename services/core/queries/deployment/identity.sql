SELECT id AS deployment_id, is_another_database(identity) AS "is_unconfirmed!" FROM deployment;
