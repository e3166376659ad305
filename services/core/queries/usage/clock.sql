-- The clock is read after the snapshot was taken, so all that the transaction sees is in the past.
SELECT clock_timestamp() AS "now!", pruned_until FROM usage_horizon;
