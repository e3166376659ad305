INSERT INTO revisions (
    id, environment_id, number, generation, account_id,
    provider, config, secrets, secret_env, template_id, protected,
    default_ttl, max_ttl, keep_duration, max_sandboxes, warm_pool_size,
    pinned_secrets, withheld_capabilities, keep_alive_interval,
    settings, env, allowed_images, template_environments,
    max_snapshots, max_snapshot_ttl, sleep_after,
    price_per_hour, price_per_cpu_hour, price_per_gib_hour
) VALUES (
    $1, $2, $3, $4, $5,
    $6, $7, $8, $9, $10, $11,
    $12, $13, $14, $15, $16,
    $17, $18, $19,
    $20, $21, $22, $23,
    $24, $25, $26,
    $27, $28, $29
);
