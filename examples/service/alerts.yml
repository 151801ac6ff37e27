# For a Prometheus scrape job named ubik.
groups:
  - name: ubik
    rules:
      - alert: UbikDown
        expr: up{job="ubik"} == 0
        for: 5m
        annotations:
          summary: The job is not running. `ubik inspect` has its last error.
      - alert: UbikFallingBehind
        expr: deriv(ubik_source_backlog[15m]) > 0 and min_over_time(ubik_source_backlog[15m]) > 0
        for: 15m
        annotations:
          summary: The stream {{ $labels.stream }} grows faster than it is read.
      - alert: UbikSinkAway
        expr: min_over_time(ubik_undelivered_rows[10m]) > 0
        annotations:
          summary: Results have waited for ten minutes. /healthz says why.
      - alert: UbikRowsLeftOut
        expr: increase(ubik_late_rows_total[10m]) + increase(ubik_rejected_rows_total[10m]) > 0
        annotations:
          summary: Rows of {{ $labels.stream }} were left out. ubik_rejects lists them.
      - alert: UbikSlotGrows
        expr: ubik_slot_bytes > 10e9
        annotations:
          summary: PostgreSQL keeps over 10 GB of log for the job.
