-- It looks each id up by itself. With `= ANY`, a plan made for a small table would read all of the tenant's.
-- $1 tenant, $2 request ids
SELECT wanted AS "request_id!" FROM unnest($2::text[]) wanted
WHERE (SELECT true FROM leases WHERE tenant = $1 AND request_id = wanted);
