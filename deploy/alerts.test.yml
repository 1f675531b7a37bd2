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

  # A sound cluster is quiet through one election, though b reports no names until it leads.
  - interval: 1m
    input_series:
      - { series: 'holdline_cluster_is_leader{instance="a"}', values: 1x4 0x10 }
      - { series: 'holdline_cluster_is_leader{instance="b"}', values: 0x4 1x10 }
      - { series: 'holdline_cluster_has_leader{instance="a"}', values: 1x4 0 1x9 }
      - { series: 'holdline_cluster_has_leader{instance="b"}', values: 1x15 }
      - { series: 'holdline_cluster_term{instance="a"}', values: 9x4 0 10x9 }
      - { series: 'holdline_cluster_term{instance="b"}', values: 9x4 10x10 }
      - { series: 'holdline_cluster_voters{instance="b"}', values: 3x15 }
      - { series: 'holdline_cluster_sound_voters{instance="b"}', values: 3x4 2 2 3x8 }
      - { series: 'holdline_cluster_log_damaged{instance="b"}', values: 0x15 }
      - { series: 'holdline_backlog_quota_bytes{instance="a"}', values: 100x4 0 100x9 }
      - { series: 'holdline_backlog_quota_bytes{instance="b"}', values: 100x15 }
      - { series: 'holdline_subscription_backlog_bytes{instance="a",name="n"}', values: 40x4 stale }
      - { series: 'holdline_subscription_backlog_bytes{instance="b",name="n"}', values: _x5 40x10 }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples: []
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples: []

  # A node that is cut off counts no voter as sound, but only the leader's count matters.
  - interval: 1m
    input_series:
      - { series: 'holdline_cluster_has_leader{instance="c"}', values: 0x10 }
      - { series: 'holdline_cluster_is_leader{instance="c"}', values: 0x10 }
      - { series: 'holdline_cluster_voters{instance="c"}', values: 3x10 }
      - { series: 'holdline_cluster_sound_voters{instance="c"}', values: 0x10 }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples:
          - { labels: '{alertname="HoldlineNoLeader",instance="c"}', value: 1 }

  # One voter is damaged, and the lead passes from a to b meanwhile.
  - interval: 1m
    input_series:
      - { series: 'holdline_cluster_is_leader{instance="a"}', values: 1x3 0x6 }
      - { series: 'holdline_cluster_is_leader{instance="b"}', values: 0x3 1x6 }
      - { series: 'holdline_cluster_voters{instance="a"}', values: 3x10 }
      - { series: 'holdline_cluster_voters{instance="b"}', values: 3x10 }
      - { series: 'holdline_cluster_sound_voters{instance="a"}', values: 2x10 }
      - { series: 'holdline_cluster_sound_voters{instance="b"}', values: 2x10 }
      - { series: 'holdline_cluster_log_damaged{instance="c"}', values: 1x10 }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - { labels: '{alertname="HoldlineVotersUnsound"}', value: 1 }
          - { labels: '{alertname="HoldlineLogDamaged",instance="c"}', value: 1 }

  # The lead changes each minute, six times.
  - interval: 1m
    input_series:
      - { series: 'holdline_cluster_is_leader{instance="a"}', values: 1 0 1 0 1 0 1x34 }
      - { series: 'holdline_cluster_is_leader{instance="b"}', values: 0 1 0 1 0 1 0x34 }
      - { series: 'holdline_cluster_term{instance="a"}', values: 1+1x6 7x33 }
      - { series: 'holdline_cluster_term{instance="b"}', values: 1+1x6 7x33 }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 7m
        exp_samples:
          - { labels: '{alertname="HoldlineFrequentElections"}', value: 1 }
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples: []
