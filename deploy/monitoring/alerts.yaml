groups:
  - name: drover
    rules:
      - alert: DroverControllerAbsent
        expr: absent(drover_migrations_overdue)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No Drover controller leads, or it is not scraped.
          description: No migration starts or ends. Run `kubectl drover doctor`.
      - alert: DroverProgramLost
        expr: sum(increase(drover_migrations_total{outcome="Failed", reason="TargetLost"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: A migration lost its target after the commit, and may have lost the program's state.
          description: Find it with `kubectl drover status -A`.
      - alert: DroverMigrationStuck
        expr: max(drover_migrations_overdue) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: A migration is past its deadline and does not end. Its pod may be frozen.
          description: "`kubectl drover status -A` says which node it waits for."
      - alert: DroverFaultsRecur
        expr: sum by (reason) (increase(drover_migrations_total{reason=~"DumpFailed|RestoreFailed|TransferFailed|NodeError"}[1h])) >= 3
        labels: {severity: warning}
        annotations:
          summary: Live moves keep ending with {{ $labels.reason }}.
          description: See `kubectl drover status NAME --logs`, and run `drover-agent doctor` on both nodes.
      - alert: DroverNodeNotReady
        expr: max by (node) (drover_node_ready) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.node }} fails its self-test.
          description: No pod moves live from or to it. Run `drover-agent doctor` there.
      - alert: DroverQueueStalled
        expr: sum(drover_migrations_queued) > 0 and sum(increase(drover_migrations_total[15m])) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Migrations wait for their turn, and none has ended for half an hour.
          description: "`kubectl drover status -A` shows those that hold the places."
      - alert: DroverLongPauses
        expr: histogram_quantile(0.9, sum by (le) (increase(drover_migration_pause_seconds_bucket[1h]))) > 5
        labels: {severity: info}
        annotations:
          summary: One live move in ten pauses its pod for over five seconds.
          description: Pods on the stock runtime pause longest. Give them runtimeClassName drover.
      - alert: DroverFailedOver
        expr: sum(increase(drover_migrations_total{outcome="FailedOver"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A pod went on from its standby's checkpoint, and lost what it did after that.
          description: "`kubectl drover status -A` says which, and how much time was lost."
      - alert: DroverStandbyBehind
        expr: max(drover_standbys_overdue) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A standby's checkpoint is older than twice its period.
          description: "`kubectl drover status -A` shows it. It may need a longer period, or more --standby-bandwidth."
      - alert: DroverStandbyMissing
        expr: sum(drover_standbys{state!="Ready"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A pod that asks for a standby has none.
          description: Its event StandbyFailed, or `kubectl drover status -A`, says why.
      - alert: DroverDrainFailed
        expr: sum(increase(drover_drains_total{outcome="Failed"}[15m])) > 0
        labels: {severity: info}
        annotations:
          summary: A drain has failed or was cancelled.
          description: "`kubectl drover status node/NODE` lists the pods that stayed."
