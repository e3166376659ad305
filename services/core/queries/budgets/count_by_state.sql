SELECT known AS "state!", (SELECT count(*) FROM current_budgets WHERE state = known) AS "count!"
FROM unnest(enum_range(NULL::budget_state)) known;
