-- $1 ids
SELECT v.id, e.tenant, e.name AS environment, v.number, v.generation, v.account_id, a.name AS account, v.created_at,
    v.provider, v.config, v.secrets, v.secret_env, v.default_ttl, v.max_ttl, v.keep_duration,
    v.max_sandboxes, v.warm_pool_size, v.template_id, v.protected,
    v.settings, v.env, v.allowed_images, v.template_environments, v.max_snapshots, v.max_snapshot_ttl, v.sleep_after,
    v.price_per_hour, v.price_per_cpu_hour, v.price_per_gib_hour,
    v.pinned_secrets, v.withheld_capabilities, v.keep_alive_interval
FROM revisions v JOIN environments e ON e.id = v.environment_id JOIN accounts a ON a.id = v.account_id
WHERE v.id = ANY($1);
