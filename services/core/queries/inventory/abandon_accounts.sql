-- Ends the inventories of the accounts that nothing uses, and forgets their orphans. Says whether there were any.
-- $1 accounts
WITH abandoned AS (
    UPDATE accounts a SET inventory_due_at = NULL, inventory_error = NULL
    WHERE id = ANY($1) AND NOT EXISTS (
            SELECT FROM environments e JOIN revisions v ON v.id = e.revision_id
            WHERE v.account_id = a.id AND e.state <> 'deleted')
        AND (
            SELECT true FROM resources
            WHERE indexed_by('resources_of_account', id) AND account_id = a.id AND state < 'destroyed' LIMIT 1
        ) IS NULL
    RETURNING id
), forgotten AS (
    DELETE FROM orphans o USING revisions v, abandoned WHERE v.id = o.revision_id AND v.account_id = abandoned.id
)
SELECT EXISTS (SELECT FROM abandoned) AS "any!";
