-- $1 id
DELETE FROM orphans WHERE id = $1;
