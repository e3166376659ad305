INSERT INTO tenants (name, max_sandboxes) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET max_sandboxes = $2;
