-- Makes claims last for a TTL from now. It skips a locked row, which is most likely getting its
-- claim's last write.
-- $1 ids, $2 tokens, $3 TTL
UPDATE resources SET due_at = now() + $3::interval
WHERE id = ANY(ARRAY(
    SELECT id FROM resources JOIN unnest($1::uuid[], $2::uuid[]) AS held (id, claim) USING (id, claim)
    FOR UPDATE OF resources SKIP LOCKED));
