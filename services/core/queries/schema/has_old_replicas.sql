SELECT has_old_replicas() AS "exists!";
