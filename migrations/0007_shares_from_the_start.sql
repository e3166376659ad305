-- It reads and rewrites no row of `leases`.

-- A lease that asks for a share has it from the commit that makes it active.
CREATE FUNCTION share_new_lease() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    is_public boolean := NEW.choices->'share'->'public_ports';
BEGIN
    INSERT INTO shares (name, sandbox_id, tenant, public_ports, resume_on_use, key_ids)
    VALUES (gen_random_uuid(), NEW.sandbox_id, NEW.tenant, is_public,
        (NEW.choices->'share'->'resume_on_use')::boolean, ARRAY[(NEW.choices->'share'->>'key')::uuid])
    ON CONFLICT (sandbox_id) DO NOTHING;
    IF FOUND THEN
        INSERT INTO new_events (type, actor, reason, tenant, environment, lease_id, resource_id)
        VALUES ('share_created', NEW.actor,
            CASE WHEN is_public THEN 'its ports are public' ELSE 'its ports need a token' END,
            NEW.tenant, NEW.environment, NEW.id, NEW.sandbox_id);
    END IF;
    NEW.has_extras := true;
    RETURN NEW;
END $$;
CREATE TRIGGER add_share BEFORE INSERT OR UPDATE OF state ON leases FOR EACH ROW
    WHEN (NEW.state = 'active' AND NEW.choices ? 'share') EXECUTE FUNCTION share_new_lease();
