# docs/monitoring.md has a runbook entry for each alert. Prefix runbook_url with the address of your copy.
groups:
  - name: nodegate
    rules:
      - alert: NodegateNodeOut
        expr: nodegate_ready == 0 unless nodegate_drained == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is out of the load balancer, and nobody drained it"
          runbook_url: docs/monitoring.md#nodegatenodeout

      # At least two nodes, and more than a fifth of the job.
      - alert: NodegateManyNodesOut
        expr: |
          (count by (job, reason) (nodegate_not_ready_reason == 1 unless ignoring (reason) nodegate_drained == 1) >= 2)
            > on (job) group_left () count by (job) (nodegate_ready) / 5
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} nodes are out for one reason, {{ $labels.reason }}"
          runbook_url: docs/monitoring.md#nodegatemanynodesout

      # The nodes go on saying 200, so the load balancer shows nothing while clients fail.
      - alert: NodegateSharedFailure
        expr: count by (job, check) (nodegate_shared_failure == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The check {{ $labels.check }} fails on {{ $value }} nodes, which stay in service because their peers do no better"
          runbook_url: docs/monitoring.md#nodegatesharedfailure

      - alert: NodegateNotBackFromReboot
        expr: nodegate_boot_recovery_overdue == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not been ready since it booted"
          runbook_url: docs/monitoring.md#nodegatenotbackfromreboot

      - alert: NodegateUnreachable
        expr: up{job="nodegate"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "nodegate on {{ $labels.instance }} cannot be scraped"
          runbook_url: docs/monitoring.md#nodegateunreachable

      # The load balancer drops a node whose nodegate is down. The last line also covers a job that has no targets.
      - alert: NodegateManyNodesDown
        expr: |
          (count(up{job="nodegate"} == 0) >= 2) > count(up{job="nodegate"}) / 5
            or absent(up{job="nodegate"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: nodegate cannot be scraped on much or all of the fleet
          runbook_url: docs/monitoring.md#nodegatemanynodesdown

      # Such a node is seldom up long enough for a `for` clause.
      - alert: NodegateBootLoop
        expr: max_over_time(nodegate_boot_loop[15m]) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps rebooting"
          runbook_url: docs/monitoring.md#nodegatebootloop

      - alert: NodegateNotChecked
        expr: time() - nodegate_lb_last_check_timestamp_seconds > 300
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No load balancer is checking {{ $labels.instance }}"
          runbook_url: docs/monitoring.md#nodegatenotchecked

      - alert: NodegateDrainForgotten
        expr: time() - nodegate_drain_start_timestamp_seconds > 4 * 3600 and nodegate_drained == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has been drained for over four hours"
          runbook_url: docs/monitoring.md#nodegatedrainforgotten

      - alert: NodegateReloadFailed
        expr: nodegate_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "nodegate on {{ $labels.instance }} refused its new settings"
          runbook_url: docs/monitoring.md#nodegatereloadfailed

      - alert: NodegateStateNotStored
        expr: nodegate_state_store_ok == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "nodegate on {{ $labels.instance }} cannot store its state"
          runbook_url: docs/monitoring.md#nodegatestatenotstored

      # An upgrade of the ingress or a drain takes a node out once.
      - alert: NodegateFlapping
        expr: round(increase(nodegate_transitions_total{to="not-ready"}[30m])) >= 4
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has left the load balancer {{ $value }} times in 30 minutes"
          runbook_url: docs/monitoring.md#nodegateflapping

      # One alert for each check, however many nodes have it. nodegate's own config and state have alerts above.
      - alert: NodegateLastingWarning
        expr: |
          count by (job, check) (
            min_over_time((sum without (state) (nodegate_check_state{state=~"warn|fail", check!="nodegate"}))[30m:1m]) == 1
              and nodegate_check_muted offset 30m == 0 and nodegate_check_muted == 0
              and ignoring (check) nodegate_ready == 1
          )
        labels: {severity: warning}
        annotations:
          summary: "The check {{ $labels.check }} has warned for 30 minutes on {{ $value }} of the nodes in service"
          runbook_url: docs/monitoring.md#nodegatelastingwarning
