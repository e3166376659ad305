-- A `settings` value has any of the keys image, cpu, memory, disk and egress, each as people write it.

ALTER TABLE revisions
    ADD settings jsonb NOT NULL DEFAULT '{}',
    ADD env jsonb NOT NULL DEFAULT '{}',
    ADD allowed_images jsonb NOT NULL DEFAULT '[]',
    -- By name, in the same tenant.
    ADD template_environments text[] NOT NULL DEFAULT '{}';

-- What its acquire asked for: any of the keys of `settings`, template_id and env.
ALTER TABLE leases ADD choices jsonb NOT NULL DEFAULT '{}';

-- What its create asks for, with the provider's defaults filled in.
ALTER TABLE resources ADD settings jsonb NOT NULL DEFAULT '{}';
