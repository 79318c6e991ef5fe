# Prometheus alert rules for a supervisor's /metrics. `weir limits ID` explains the limit that an alert names.
groups:
  - name: weir
    rules:
      - alert: WeirBudgetNearlyFull
        # Caches and lists that forget their oldest entry are meant to be full.
        expr: |
          weir_limit_in_use{limit=~"(egress|http2|memory|middleware|websocket)\\..*|audit\\.queue_bytes"}
            / (weir_limit_effective > 0) > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.limit }} has been over 80% full for five minutes on {{ $labels.instance }}"

      - alert: WeirWorkIsQueueing
        # Under a time limit, waiting is ordinary. Only a budget has something in use.
        expr: weir_limit_waiting > 0 and weir_limit_in_use > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Traffic has waited for {{ $labels.limit }} for two minutes on {{ $labels.instance }}"

      - alert: WeirIsShedding
        expr: |
          increase(weir_limit_hits_total{limit=~".*waiters|http2\\.streams|middleware\\..*sessions"}[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has refused traffic at {{ $labels.limit }}"

      - alert: WeirDestinationIsAtItsShare
        # A hit is a refusal, or an idle connection that was closed to make room.
        expr: increase(weir_limit_hits_total{limit=~"egress\\.destination_percent"}[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "One destination holds all that {{ $labels.limit }} allows on {{ $labels.instance }}"

      - alert: WeirLosesAuditRecords
        expr: increase(weir_audit_dropped_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "The audit log of {{ $labels.instance }} has gaps"

      - alert: WeirCannotAccept
        expr: increase(weir_accept_errors_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} fails to accept connections; it may be out of descriptors"

      - alert: WeirRunsOnOldFiles
        expr: weir_reload_refused > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused its latest policy or operator file, and runs on the last good ones"
