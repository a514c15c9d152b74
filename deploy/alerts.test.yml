# promtool test rules deploy/alerts.test.yml

rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a counter's first appearance fires its alert, which then ends
    interval: 1m
    input_series:
      - series: up{job="api",instance="a"}
        values: 1x60
      - series: pgretry_exhausted_total{db="shop",name="pay",rule="deadlock",job="api",instance="a"}
        values: _x20 1x40
      - series: pgretry_unknown_outcomes_total{db="shop",name="pay",job="api",instance="a"}
        values: _x20 1x40
      - series: pgretry_unfamiliar_errors_total{db="shop",name="pay",rule="internal_error",job="api",instance="a"}
        values: _x20 1x40
      - series: pgretry_breaker_transitions_total{db="shop",state="open",job="api",instance="a"}
        values: _x20 1x40
      - series: pgretry_breaker_open{db="shop",job="api",instance="a"}
        values: 0x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="PgretryAttemptsExhausted"}', value: 1}
          - {labels: '{alertname="PgretryBreakerOpen"}', value: 1}
          - {labels: '{alertname="PgretryUnknownOutcome"}', value: 1}
          - {labels: '{alertname="PgretryUnfamiliarError"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 32m
        exp_samples: []
    alert_rule_test:
      - alertname: PgretryAttemptsExhausted
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, job: api, db: shop, name: pay, rule: deadlock}
            exp_annotations:
              summary: "pay on shop ran out of attempts: deadlock"
              description: >-
                Callers got errors. After conflicts, look for hot keys and long transactions before you
                allow more attempts. After transient errors, look for overload, or for a failover that
                took longer than the retry window.
      - alertname: PgretryBreakerOpen
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: critical, job: api, db: shop}
            exp_annotations:
              summary: "The circuit breaker of shop is open, or just was"
              description: >-
                Calls were turned away after too many transient errors. Look for a failover or leader
                movement, overload, full connection slots and network faults. `pgretry doctor` shows
                which node accepts writes.
      - alertname: PgretryUnknownOutcome
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: critical, job: api, db: shop, name: pay}
            exp_annotations:
              summary: "pay on shop may or may not have committed"
              description: >-
                Find "the outcome is unknown" in the service's log. A later line with its ticket gives
                the settler's answer, or why there is none. If the process has ended, give the ticket to
                `pgretry resolve` within 10 minutes. Without a ticket, repeat a keyed call with its key,
                and check any other against the data. Then look for a failover or a caller's timeout.
      - alertname: PgretryUnfamiliarError
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, job: api, db: shop, name: pay, rule: internal_error}
            exp_annotations:
              summary: "pay on shop met an unfamiliar error"
              description: >-
                It was not retried. Find "unfamiliar error" in the service's log, and read the server's
                log for that time. Report an internal error to the vendor. Add a rule for it only once
                you know that it is transient.

  - name: a later event fires it again
    interval: 1m
    input_series:
      - series: up{job="api",instance="a"}
        values: 1x60
      - series: pgretry_exhausted_total{db="shop",name="pay",rule="deadlock",job="api",instance="a"}
        values: 1x29 2x30
      - series: pgretry_unknown_outcomes_total{db="shop",name="pay",job="api",instance="a"}
        values: 1x29 2x30
      - series: pgretry_unfamiliar_errors_total{db="shop",name="pay",rule="internal_error",job="api",instance="a"}
        values: 1x29 2x30
      - series: pgretry_breaker_transitions_total{db="shop",state="open",job="api",instance="a"}
        values: 1x29 2x30
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 29m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="PgretryAttemptsExhausted"}', value: 1}
          - {labels: '{alertname="PgretryBreakerOpen"}', value: 1}
          - {labels: '{alertname="PgretryUnknownOutcome"}', value: 1}
          - {labels: '{alertname="PgretryUnfamiliarError"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 42m
        exp_samples: []

  - name: scrapes that fail are no event
    interval: 1m
    input_series:
      - series: up{job="api",instance="a"}
        values: 1x19 0x14 1x25
      - series: pgretry_exhausted_total{db="shop",name="pay",rule="deadlock",job="api",instance="a"}
        values: 1x19 stale _x14 1x25
      - series: pgretry_unknown_outcomes_total{db="shop",name="pay",job="api",instance="a"}
        values: 1x19 stale _x14 1x25
      - series: pgretry_unfamiliar_errors_total{db="shop",name="pay",rule="internal_error",job="api",instance="a"}
        values: 1x19 stale _x14 1x25
      - series: pgretry_breaker_transitions_total{db="shop",state="open",job="api",instance="a"}
        values: 1x19 stale _x14 1x25
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 36m
        exp_samples: []

  - name: an event while scrapes fail is seen afterwards
    interval: 1m
    input_series:
      - series: up{job="api",instance="a"}
        values: 1x19 0x14 1x25
      - series: pgretry_unknown_outcomes_total{db="shop",name="pay",job="api",instance="a"}
        values: 1x19 stale _x14 2x25
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 34m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 36m
        exp_samples:
          - {labels: '{alertname="PgretryUnknownOutcome"}', value: 1}

  - name: after a restart, the same count is a new event
    interval: 1m
    input_series:
      - series: up{job="api",instance="a"}
        values: 1x19 0 1x39
      - series: pgretry_unknown_outcomes_total{db="shop",name="pay",job="api",instance="a"}
        values: 1x19 stale _x2 1x30
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 22m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 23m
        exp_samples:
          - {labels: '{alertname="PgretryUnknownOutcome"}', value: 1}

  - name: the alert outlives a process that dies
    interval: 1m
    input_series:
      - series: up{job="api",instance="a"}
        values: 1x20 0x39
      - series: pgretry_unknown_outcomes_total{db="shop",name="pay",job="api",instance="a"}
        values: _x20 1 stale
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 28m
        exp_samples:
          - {labels: '{alertname="PgretryUnknownOutcome"}', value: 1}

  - name: a breaker that stays open keeps firing, and its closing is no event
    interval: 1m
    input_series:
      - series: up{job="api",instance="a"}
        values: 1x60
      - series: pgretry_breaker_open{db="shop",job="api",instance="a"}
        values: 1x39 0x20
      - series: pgretry_breaker_transitions_total{db="shop",state="closed",job="api",instance="a"}
        values: _x40 1x20
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 39m
        exp_samples:
          - {labels: '{alertname="PgretryBreakerOpen"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 41m
        exp_samples: []

  - name: retries add up over rules to more than a tenth of the calls
    interval: 1m
    input_series:
      - series: up{job="api",instance="a"}
        values: 1x60
      - series: pgretry_call_attempts_count{db="shop",name="pay",job="api",instance="a"}
        values: 0+100x60
      - series: pgretry_retries_total{db="shop",name="pay",rule="deadlock",job="api",instance="a"}
        values: 0+8x60
      - series: pgretry_retries_total{db="shop",name="pay",rule="connection_lost",job="api",instance="a"}
        values: 0+8x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="PgretryRetriesFrequent"}', value: 1}
    alert_rule_test:
      - alertname: PgretryRetriesFrequent
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: api, db: shop, name: pay}
            exp_annotations:
              summary: "pay on shop is retried more than once in ten calls"
              description: >-
                Group the retries by rule; `pgretry rules` has advice for each. Conflicts and deadlocks
                mean contention: look for hot keys and long transactions. Timeouts and queues mean
                overload. Lost connections and tablet errors mean leader movement or restarts.

  - name: a burst of retries counts when it is the counter's first
    interval: 1m
    input_series:
      - series: up{job="api",instance="a"}
        values: 1x60
      - series: pgretry_call_attempts_count{db="shop",name="pay",job="api",instance="a"}
        values: 0+10x60
      - series: pgretry_retries_total{db="shop",name="pay",rule="deadlock",job="api",instance="a"}
        values: _x20 50x40
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 26m
        exp_samples:
          - {labels: '{alertname="PgretryRetriesFrequent"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 32m
        exp_samples: []

  - name: a small share of retries is quiet
    interval: 1m
    input_series:
      - series: up{job="api",instance="a"}
        values: 1x60
      - series: pgretry_call_attempts_count{db="shop",name="pay",job="api",instance="a"}
        values: 0+100x60
      - series: pgretry_retries_total{db="shop",name="pay",rule="deadlock",job="api",instance="a"}
        values: 0+8x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []

  - name: a few retries in an idle service are quiet
    interval: 1m
    input_series:
      - series: up{job="api",instance="a"}
        values: 1x60
      - series: pgretry_call_attempts_count{db="shop",name="pay",job="api",instance="a"}
        values: 0+1x60
      - series: pgretry_retries_total{db="shop",name="pay",rule="deadlock",job="api",instance="a"}
        values: 0+1x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []
