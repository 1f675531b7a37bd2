# Example alerts for Prometheus. They expect the broker's scrape job to be named `holdline`.
groups:
  - name: holdline
    rules:
      - alert: HoldlineDown
        expr: up{job="holdline"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer; `holdline ping` says which step fails"

      # The broker shows this for only 10 s before it exits, so scrape it every 5 s.
      - alert: HoldlineStorageFailed
        expr: max_over_time(holdline_storage_failed[15m]) == 1
        labels: { severity: critical }
        annotations:
          summary: "A write or sync failed on {{ $labels.instance }}; check its disk"

      - alert: HoldlineRestarted
        expr: resets(holdline_uptime_seconds[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has restarted; its log says why"

      - alert: HoldlineStorageStuck
        expr: holdline_storage_stuck_seconds > 10
        labels: { severity: critical }
        annotations:
          summary: "The disk of {{ $labels.instance }} is not finishing writes"

      - alert: HoldlineNoRoom
        expr: holdline_disk_full + holdline_log_full > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Publishers wait for room on {{ $labels.instance }}"

      - alert: HoldlineDiskTooSmall
        expr: holdline_disk_free_bytes < holdline_log_limit_bytes - holdline_log_bytes
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The disk of {{ $labels.instance }} will fill before the log reaches --max-disk"

      - alert: HoldlineRetentionSuspended
        expr: holdline_retention_suspended == 1
        labels: { severity: critical }
        annotations:
          summary: "Damage has suspended retention on {{ $labels.instance }}"

      - alert: HoldlineBacklogNearQuota
        expr: >-
          holdline_subscription_backlog_bytes
          / ignoring (name) group_left holdline_backlog_quota_bytes > 0.5
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The backlog of {{ $labels.name }} is over half way to making publishers wait"

      - alert: HoldlinePublishersWait
        expr: holdline_waiting_publishers > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Publishers are held up on {{ $labels.instance }}; `holdline status` says why"

      - alert: HoldlineSubscriptionOverflowing
        expr: holdline_subscription_overflowing == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} is at its cap, and loses its oldest events"

      - alert: HoldlineSubscriptionBehind
        expr: holdline_subscription_backlog_age_seconds > 300
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} is {{ $value | humanizeDuration }} behind"

      - alert: HoldlineWorkerInTrouble
        expr: sum without (state) (holdline_workers{state=~"gone|failing|failed"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Worker {{ $labels.name }} is gone or failing; `holdline workers` says why"

      - alert: HoldlineDeadLetters
        expr: holdline_dead_letters > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} has {{ $value }} dead letters"

      - alert: HoldlineEventsMissed
        expr: increase(holdline_gaps_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A subscriber of {{ $labels.instance }} was told of a gap"

      - alert: HoldlineSlowDisk
        expr: histogram_quantile(0.99, rate(holdline_sync_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Syncs on {{ $labels.instance }} take up to {{ $value | humanizeDuration }}"

  # A single broker has none of these metrics. Scrape every node: only the leader reports on names,
  # so an alert above that has a `name` moves to the new leader, and begins its `for` again.
  - name: holdline-cluster
    rules:
      - alert: HoldlineNoLeader
        expr: holdline_cluster_has_leader == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has no leader, and turns clients away"

      # The others only repeat the leader's count. Without `instance`, it outlasts an election.
      - alert: HoldlineVotersUnsound
        expr: >-
          max without (instance) (
            (holdline_cluster_voters - holdline_cluster_sound_voters)
            and holdline_cluster_is_leader == 1
          ) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Voters unreachable, behind or damaged: {{ $value }}; `holdline status` says which"

      - alert: HoldlineLogDamaged
        expr: holdline_cluster_log_damaged == 1
        labels: { severity: warning }
        annotations:
          summary: "The log of {{ $labels.instance }} is damaged, and awaits a rebuild; check its disk"

      # Only a leader's term, since a node that is starting reports 0. Restarting five nodes in turn
      # may take five elections.
      - alert: HoldlineFrequentElections
        expr: >-
          changes(
            max without (instance) (holdline_cluster_term and holdline_cluster_is_leader == 1)[30m:15s]
          ) > 5
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} elections in 30 minutes; check the nodes' network and disks"
