-- $1 tenant, $2 request id
SELECT id FROM leases WHERE tenant = $1 AND request_id = $2;
