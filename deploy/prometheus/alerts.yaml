# Alerts for one deployment. Every replica reports the whole ledger, so gauges take the maximum and
# never the sum. If one Prometheus watches several deployments, add your label for that to each `by`.
groups:
  - name: leasehold
    rules:
      - alert: LeaseholdTeardownStuck
        expr: max by (provider) (leasehold_teardown_stuck) > 0
        for: 5m
        labels:
          severity: page
        annotations:
          summary: "{{ $value }} cleanups are stuck at {{ $labels.provider }}, and their sandboxes may still cost money."
          runbook: docs/recovery.md#what-is-stuck-and-why

      - alert: LeaseholdTeardownsLate
        expr: max by (provider) (leasehold_teardown_oldest_age_seconds) > 600
        for: 1m
        labels:
          severity: ticket
        annotations:
          summary: "A cleanup has been pending at {{ $labels.provider }} for more than ten minutes."
          runbook: docs/recovery.md#what-is-stuck-and-why

      - alert: LeaseholdWorkerDown
        expr: max by (provider) (leasehold_worker_ready) == 0
        for: 5m
        labels:
          severity: page
        annotations:
          summary: "No replica reaches a worker of {{ $labels.provider }}, so nothing is created or destroyed there."
          runbook: docs/recovery.md#a-worker-is-down

      - alert: LeaseholdOrphans
        expr: max by (provider) (leasehold_orphans) > 0
        for: 15m
        labels:
          severity: ticket
        annotations:
          summary: "{{ $labels.provider }} has {{ $value }} sandboxes or templates that the ledger does not know."
          runbook: docs/recovery.md#find-orphans

      - alert: LeaseholdInventoryFailing
        expr: max by (provider) (leasehold_inventory_failing) > 0
        for: 30m
        labels:
          severity: ticket
        annotations:
          summary: "The inventory of {{ $labels.provider }} fails, so orphans there would go unseen."
          runbook: docs/recovery.md#find-orphans

      - alert: LeaseholdBudgetRunningOut
        expr: max by (state) (leasehold_budgets{state!="within"}) > 0
        for: 1m
        labels:
          severity: ticket
        annotations:
          summary: "{{ $value }} budgets are {{ $labels.state }}. Once one is reached, new leases are refused."
          runbook: docs/recovery.md#a-budget-is-spent

      - alert: LeaseholdDown
        expr: absent(leasehold_database_up == 1)
        for: 2m
        labels:
          severity: page
        annotations:
          summary: "No replica is running with Postgres in reach, so no lease is renewed and nothing is cleaned up."
          runbook: docs/recovery.md#no-replica-reaches-postgres

      - alert: LeaseholdOverloaded
        expr: sum by (limit) (rate(leasehold_calls_shed_total[5m])) > 0.1
        for: 10m
        labels:
          severity: ticket
        annotations:
          summary: "Calls are being refused at the limit {{ $labels.limit }}."
          runbook: docs/recovery.md#calls-are-refused-or-fail

      - alert: LeaseholdCallsFailing
        expr: |
          sum(rate(leasehold_call_duration_seconds_count{method=~"leasehold.v1.*", code=~"INTERNAL|UNKNOWN|UNAVAILABLE|DEADLINE_EXCEEDED"}[5m]))
            / sum(rate(leasehold_call_duration_seconds_count{method=~"leasehold.v1.*"}[5m])) > 0.05
        for: 10m
        labels:
          severity: page
        annotations:
          summary: "More than 5% of calls to the API fail through no fault of the caller."
          runbook: docs/recovery.md#calls-are-refused-or-fail
