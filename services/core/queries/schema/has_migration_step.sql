SELECT EXISTS (SELECT FROM migration_steps WHERE subject = $1) AS "exists!";
