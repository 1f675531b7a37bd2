# For `promtool test rules`.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'holdline_backlog_quota_bytes{instance="b"}', values: 100x10 }
      - { series: 'holdline_subscription_backlog_bytes{instance="b",name="large"}', values: 60x10 }
      - { series: 'holdline_subscription_backlog_bytes{instance="b",name="small"}', values: 40x10 }
      - { series: 'holdline_storage_failed{instance="b"}', values: 0 1 0x8 }
      - { series: 'holdline_disk_full{instance="b"}', values: 0x10 }
      - { series: 'holdline_log_full{instance="b"}', values: 1x10 }
      - { series: 'holdline_workers{instance="b",name="w",state="failing"}', values: 1x4 stale }
      - { series: 'holdline_workers{instance="b",name="w",state="gone"}', values: _x5 1x5 }
      - { series: 'holdline_workers{instance="b",name="v",state="stopped"}', values: 1x10 }
    promql_expr_test:
      - expr: count by (alertname, name) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples:
          - { labels: '{alertname="HoldlineBacklogNearQuota",name="large"}', value: 1 }
          - { labels: '{alertname="HoldlineStorageFailed"}', value: 1 }
          - { labels: '{alertname="HoldlineNoRoom"}', value: 1 }
          - { labels: '{alertname="HoldlineWorkerInTrouble",name="w"}', value: 1 }
