-- Ends an account's inventories, if no environment points at it and nothing that we made there
-- could be alive when its last listing began.
-- $1 account, $2 when that listing began
UPDATE accounts a SET inventory_due_at = NULL
WHERE id = $1 AND NOT EXISTS (
        SELECT FROM environments e JOIN revisions v ON v.id = e.revision_id
        WHERE v.account_id = a.id AND e.state <> 'deleted')
    AND (
        SELECT true FROM resources
        WHERE indexed_by('resources_of_account', id) AND account_id = a.id AND state < 'destroyed' LIMIT 1
    ) IS NULL
    -- Newest first, so that it reads all of the account's rows only once: when it finds none.
    AND (
        SELECT true FROM resources
        WHERE indexed_by('resources_of_account', id) AND account_id = a.id
            AND greatest(state_changed_at, coalesce(hard_deadline, requested_deadline)) > $2
        ORDER BY state DESC, kind DESC, id DESC LIMIT 1
    ) IS NULL;
