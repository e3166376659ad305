# Run it with: promtool test rules deploy/prometheus/alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - name: a cleanup is late and then stuck, and two replicas count it once
    interval: 1m
    input_series:
      - {series: 'leasehold_teardown_oldest_age_seconds{provider="cloud", instance="a"}', values: 0+60x40}
      - {series: 'leasehold_teardown_stuck{provider="cloud", instance="a"}', values: 0x29 2x10}
      - {series: 'leasehold_teardown_stuck{provider="cloud", instance="b"}', values: 0x29 2x10}
    alert_rule_test:
      - {alertname: LeaseholdTeardownsLate, eval_time: 10m, exp_alerts: []}
      - alertname: LeaseholdTeardownsLate
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: ticket, provider: cloud}
            exp_annotations:
              summary: "A cleanup has been pending at cloud for more than ten minutes."
              runbook: docs/recovery.md#what-is-stuck-and-why
      - {alertname: LeaseholdTeardownStuck, eval_time: 34m, exp_alerts: []}
      - alertname: LeaseholdTeardownStuck
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: page, provider: cloud}
            exp_annotations:
              summary: "2 cleanups are stuck at cloud, and their sandboxes may still cost money."
              runbook: docs/recovery.md#what-is-stuck-and-why

  - name: a worker is down only once no replica reaches it
    interval: 1m
    input_series:
      - {series: 'leasehold_worker_ready{provider="cloud", instance="a"}', values: 0x20}
      - {series: 'leasehold_worker_ready{provider="cloud", instance="b"}', values: 1x9 0x10}
    alert_rule_test:
      - {alertname: LeaseholdWorkerDown, eval_time: 14m, exp_alerts: []}
      - alertname: LeaseholdWorkerDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: page, provider: cloud}
            exp_annotations:
              summary: "No replica reaches a worker of cloud, so nothing is created or destroyed there."
              runbook: docs/recovery.md#a-worker-is-down

  - name: orphans turn up, and the inventory keeps failing
    interval: 1m
    input_series:
      - {series: 'leasehold_orphans{provider="cloud"}', values: 3x30}
      - {series: 'leasehold_orphans{provider="clean"}', values: 0x30}
      - {series: 'leasehold_inventory_failing{provider="cloud"}', values: 1x30}
    alert_rule_test:
      - {alertname: LeaseholdOrphans, eval_time: 14m, exp_alerts: []}
      - alertname: LeaseholdOrphans
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: ticket, provider: cloud}
            exp_annotations:
              summary: "cloud has 3 sandboxes or templates that the ledger does not know."
              runbook: docs/recovery.md#find-orphans
      - {alertname: LeaseholdInventoryFailing, eval_time: 29m, exp_alerts: []}
      - alertname: LeaseholdInventoryFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: ticket, provider: cloud}
            exp_annotations:
              summary: "The inventory of cloud fails, so orphans there would go unseen."
              runbook: docs/recovery.md#find-orphans

  - name: one replica loses Postgres, and then the other vanishes
    interval: 1m
    input_series:
      - {series: 'leasehold_database_up{instance="a"}', values: 0x20}
      - {series: 'leasehold_database_up{instance="b"}', values: 1x9 stale}
    alert_rule_test:
      - {alertname: LeaseholdDown, eval_time: 11m, exp_alerts: []}
      - alertname: LeaseholdDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: "No replica is running with Postgres in reach, so no lease is renewed and nothing is cleaned up."
              runbook: docs/recovery.md#no-replica-reaches-postgres

  - name: shedding and failures that last
    interval: 1m
    input_series:
      - {series: 'leasehold_calls_shed_total{limit="--max-streams"}', values: 0x20 60+60x20}
      - {series: 'leasehold_call_duration_seconds_count{method="leasehold.v1.LeaseService/GetLease", code="NOT_FOUND"}', values: 0+100x40}
      - {series: 'leasehold_call_duration_seconds_count{method="leasehold.provider.v1.WorkerService/Get", code="UNAVAILABLE"}', values: 0+100x40}
      - {series: 'leasehold_call_duration_seconds_count{method="leasehold.v1.LeaseService/GetLease", code="UNAVAILABLE"}', values: 0x20 50+50x20}
    alert_rule_test:
      - {alertname: LeaseholdOverloaded, eval_time: 25m, exp_alerts: []}
      - {alertname: LeaseholdCallsFailing, eval_time: 25m, exp_alerts: []}
      - alertname: LeaseholdOverloaded
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: ticket, limit: --max-streams}
            exp_annotations:
              summary: "Calls are being refused at the limit --max-streams."
              runbook: docs/recovery.md#calls-are-refused-or-fail
      - alertname: LeaseholdCallsFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: "More than 5% of calls to the API fail through no fault of the caller."
              runbook: docs/recovery.md#calls-are-refused-or-fail

  - name: a budget that is near counts, and one that is within does not
    interval: 1m
    input_series:
      - {series: 'leasehold_budgets{state="within"}', values: 3x10}
      - {series: 'leasehold_budgets{state="near"}', values: 0x4 1x5}
    alert_rule_test:
      - {alertname: LeaseholdBudgetRunningOut, eval_time: 4m, exp_alerts: []}
      - alertname: LeaseholdBudgetRunningOut
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: ticket, state: near}
            exp_annotations:
              summary: "1 budgets are near. Once one is reached, new leases are refused."
              runbook: docs/recovery.md#a-budget-is-spent
