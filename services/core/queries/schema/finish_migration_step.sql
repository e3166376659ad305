DELETE FROM migration_steps WHERE position = $1;
