-- $1 lease, $2 its new sandbox, $3 reason
UPDATE leases SET sandbox_id = $2, origin = 'replaced', replace_reason = $3,
    max_expires_at = (SELECT usable_until FROM resources WHERE id = $2)
WHERE id = $1;
