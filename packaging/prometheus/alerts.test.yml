# promtool test rules packaging/prometheus/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a node that stays out alerts; a drained one and a short reboot do not
    interval: 1m
    input_series:
      - {series: 'nodegate_ready{job="nodegate", instance="a"}', values: 0x30}
      - {series: 'nodegate_ready{job="nodegate", instance="drained"}', values: 0x30}
      - {series: 'nodegate_drained{job="nodegate", instance="drained"}', values: 1x30}
      - {series: 'nodegate_ready{job="nodegate", instance="rebooted"}', values: 0x5 1x25}
    alert_rule_test:
      - {alertname: NodegateNodeOut, eval_time: 9m, exp_alerts: []}
      - alertname: NodegateNodeOut
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: nodegate, instance: a, severity: warning}
            exp_annotations:
              summary: a is out of the load balancer, and nobody drained it
              runbook_url: docs/monitoring.md#nodegatenodeout

  - name: nodes out for one reason alert together; a lone node and drains do not
    interval: 1m
    input_series:
      - {series: 'nodegate_ready{job="nodegate", instance="a"}', values: 0x10}
      - {series: 'nodegate_ready{job="nodegate", instance="b"}', values: 0x10}
      - {series: 'nodegate_ready{job="nodegate", instance="c"}', values: 0x10}
      - {series: 'nodegate_ready{job="nodegate", instance="d"}', values: 0x10}
      - {series: 'nodegate_ready{job="nodegate", instance="e"}', values: 0x10}
      - {series: 'nodegate_not_ready_reason{job="nodegate", instance="a", reason="rules-missing"}', values: 1x10}
      - {series: 'nodegate_not_ready_reason{job="nodegate", instance="b", reason="rules-missing"}', values: 1x10}
      - {series: 'nodegate_not_ready_reason{job="nodegate", instance="c", reason="ingress-down"}', values: 1x10}
      - {series: 'nodegate_not_ready_reason{job="nodegate", instance="d", reason="drained"}', values: 1x10}
      - {series: 'nodegate_not_ready_reason{job="nodegate", instance="e", reason="drained"}', values: 1x10}
      - {series: 'nodegate_drained{job="nodegate", instance="d"}', values: 1x10}
      - {series: 'nodegate_drained{job="nodegate", instance="e"}', values: 1x10}
    alert_rule_test:
      - {alertname: NodegateManyNodesOut, eval_time: 1m, exp_alerts: []}
      - alertname: NodegateManyNodesOut
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: nodegate, reason: rules-missing, severity: critical}
            exp_annotations:
              summary: 2 nodes are out for one reason, rules-missing
              runbook_url: docs/monitoring.md#nodegatemanynodesout

  - name: two nodes in ten are not many
    interval: 1m
    input_series:
      - {series: 'nodegate_ready{job="nodegate", instance="a"}', values: 0x10}
      - {series: 'nodegate_ready{job="nodegate", instance="b"}', values: 0x10}
      - {series: 'nodegate_ready{job="nodegate", instance="c"}', values: 1x10}
      - {series: 'nodegate_ready{job="nodegate", instance="d"}', values: 1x10}
      - {series: 'nodegate_ready{job="nodegate", instance="e"}', values: 1x10}
      - {series: 'nodegate_ready{job="nodegate", instance="f"}', values: 1x10}
      - {series: 'nodegate_ready{job="nodegate", instance="g"}', values: 1x10}
      - {series: 'nodegate_ready{job="nodegate", instance="h"}', values: 1x10}
      - {series: 'nodegate_ready{job="nodegate", instance="i"}', values: 1x10}
      - {series: 'nodegate_ready{job="nodegate", instance="j"}', values: 1x10}
      - {series: 'nodegate_not_ready_reason{job="nodegate", instance="a", reason="rules-missing"}', values: 1x10}
      - {series: 'nodegate_not_ready_reason{job="nodegate", instance="b", reason="rules-missing"}', values: 1x10}
    alert_rule_test:
      - {alertname: NodegateManyNodesOut, eval_time: 5m, exp_alerts: []}

  - name: an overdue boot alerts until the node is back
    interval: 1m
    input_series:
      - {series: 'nodegate_boot_recovery_overdue{job="nodegate", instance="a"}', values: 0x9 1x9 0x9}
    alert_rule_test:
      - {alertname: NodegateNotBackFromReboot, eval_time: 9m, exp_alerts: []}
      - alertname: NodegateNotBackFromReboot
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: nodegate, instance: a, severity: warning}
            exp_annotations:
              summary: a has not been ready since it booted
              runbook_url: docs/monitoring.md#nodegatenotbackfromreboot
      - {alertname: NodegateNotBackFromReboot, eval_time: 21m, exp_alerts: []}

  - name: a machine that never comes back alerts
    interval: 1m
    input_series:
      - {series: 'up{job="nodegate", instance="a"}', values: 1 0x20}
      - {series: 'up{job="nodegate", instance="rebooted"}', values: 1 0x4 1x15}
      - {series: 'up{job="other", instance="a"}', values: 0x20}
    alert_rule_test:
      - alertname: NodegateUnreachable
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: nodegate, instance: a, severity: warning}
            exp_annotations:
              summary: nodegate on a cannot be scraped
              runbook_url: docs/monitoring.md#nodegateunreachable

  - name: a boot loop stays firing while the node is down
    interval: 1m
    input_series:
      - {series: 'nodegate_boot_loop{job="nodegate", instance="a"}', values: 0 1 stale}
      - {series: 'nodegate_boot_loop{job="nodegate", instance="b"}', values: 0x30}
    alert_rule_test:
      - alertname: NodegateBootLoop
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: nodegate, instance: a, severity: warning}
            exp_annotations:
              summary: a keeps rebooting
              runbook_url: docs/monitoring.md#nodegatebootloop
      - {alertname: NodegateBootLoop, eval_time: 20m, exp_alerts: []}

  - name: a node that was never checked alerts
    interval: 1m
    input_series:
      - {series: 'nodegate_lb_last_check_timestamp_seconds{job="nodegate", instance="a"}', values: 0x30}
      - {series: 'nodegate_lb_last_check_timestamp_seconds{job="nodegate", instance="checked"}', values: 0+60x30}
    alert_rule_test:
      - alertname: NodegateNotChecked
        eval_time: 17m
        exp_alerts:
          - exp_labels: {job: nodegate, instance: a, severity: warning}
            exp_annotations:
              summary: No load balancer is checking a
              runbook_url: docs/monitoring.md#nodegatenotchecked

  - name: checks that stop alert
    interval: 1m
    input_series:
      - {series: 'nodegate_lb_last_check_timestamp_seconds{job="nodegate", instance="a"}', values: 0+60x20 1200x30}
    alert_rule_test:
      - {alertname: NodegateNotChecked, eval_time: 30m, exp_alerts: []}
      - alertname: NodegateNotChecked
        eval_time: 37m
        exp_alerts:
          - exp_labels: {job: nodegate, instance: a, severity: warning}
            exp_annotations:
              summary: No load balancer is checking a
              runbook_url: docs/monitoring.md#nodegatenotchecked

  - name: only a drain that lasts alerts
    interval: 1m
    input_series:
      - {series: 'nodegate_drained{job="nodegate", instance="a"}', values: 1x300}
      - {series: 'nodegate_drain_start_timestamp_seconds{job="nodegate", instance="a"}', values: 60x300}
      - {series: 'nodegate_drained{job="nodegate", instance="b"}', values: 0x300}
      - {series: 'nodegate_drain_start_timestamp_seconds{job="nodegate", instance="b"}', values: 0x300}
    alert_rule_test:
      - {alertname: NodegateDrainForgotten, eval_time: 4h, exp_alerts: []}
      - alertname: NodegateDrainForgotten
        eval_time: 4h10m
        exp_alerts:
          - exp_labels: {job: nodegate, instance: a, severity: warning}
            exp_annotations:
              summary: a has been drained for over four hours
              runbook_url: docs/monitoring.md#nodegatedrainforgotten

  - name: a refused reload alerts until a good one
    interval: 1m
    input_series:
      - {series: 'nodegate_config_last_reload_successful{job="nodegate", instance="a"}', values: 1 0x9 1x5}
    alert_rule_test:
      - alertname: NodegateReloadFailed
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: nodegate, instance: a, severity: warning}
            exp_annotations:
              summary: nodegate on a refused its new settings
              runbook_url: docs/monitoring.md#nodegatereloadfailed
      - {alertname: NodegateReloadFailed, eval_time: 12m, exp_alerts: []}

  - name: state that cannot be stored alerts
    interval: 1m
    input_series:
      - {series: 'nodegate_state_store_ok{job="nodegate", instance="a"}', values: 0x20}
      - {series: 'nodegate_state_store_ok{job="nodegate", instance="b"}', values: 1x20}
    alert_rule_test:
      - alertname: NodegateStateNotStored
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: nodegate, instance: a, severity: warning}
            exp_annotations:
              summary: nodegate on a cannot store its state
              runbook_url: docs/monitoring.md#nodegatestatenotstored

  - name: nodegate down on every node pages
    interval: 1m
    input_series:
      - {series: 'up{job="nodegate", instance="a"}', values: 1 0x9}
      - {series: 'up{job="nodegate", instance="b"}', values: 1 0x9}
      - {series: 'up{job="nodegate", instance="c"}', values: 1 0x9}
    alert_rule_test:
      - {alertname: NodegateManyNodesDown, eval_time: 2m, exp_alerts: []}
      - alertname: NodegateManyNodesDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: nodegate cannot be scraped on much or all of the fleet
              runbook_url: docs/monitoring.md#nodegatemanynodesdown

  - name: nodegate down on two nodes in three pages
    interval: 1m
    input_series:
      - {series: 'up{job="nodegate", instance="a"}', values: 1 0x9}
      - {series: 'up{job="nodegate", instance="b"}', values: 1 0x9}
      - {series: 'up{job="nodegate", instance="c"}', values: 1x10}
    alert_rule_test:
      - {alertname: NodegateManyNodesDown, eval_time: 2m, exp_alerts: []}
      - alertname: NodegateManyNodesDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: nodegate cannot be scraped on much or all of the fleet
              runbook_url: docs/monitoring.md#nodegatemanynodesdown

  - name: a fleet whose targets have vanished pages
    interval: 1m
    input_series:
      - {series: 'up{job="nodegate", instance="a"}', values: 1 stale}
    alert_rule_test:
      - {alertname: NodegateManyNodesDown, eval_time: 2m, exp_alerts: []}
      - alertname: NodegateManyNodesDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: nodegate cannot be scraped on much or all of the fleet
              runbook_url: docs/monitoring.md#nodegatemanynodesdown

  - name: one node down does not page
    interval: 1m
    input_series:
      - {series: 'up{job="nodegate", instance="a"}', values: 0x10}
      - {series: 'up{job="nodegate", instance="b"}', values: 1x10}
      - {series: 'up{job="nodegate", instance="c"}', values: 1x10}
    alert_rule_test:
      - {alertname: NodegateManyNodesDown, eval_time: 5m, exp_alerts: []}

  - name: a node that flaps alerts until it has settled; one that goes out three times does not
    interval: 1m
    input_series:
      - {series: 'nodegate_transitions_total{job="nodegate", instance="a", to="not-ready"}', values: 0x30 1 2 3 4x50}
      - {series: 'nodegate_transitions_total{job="nodegate", instance="b", to="not-ready"}', values: 0x30 1 2 3x50}
    alert_rule_test:
      - {alertname: NodegateFlapping, eval_time: 33m, exp_alerts: []}
      - {alertname: NodegateFlapping, eval_time: 70m, exp_alerts: []}
      - alertname: NodegateFlapping
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: nodegate, instance: a, to: not-ready, severity: warning}
            exp_annotations:
              summary: a has left the load balancer 4 times in 30 minutes
              runbook_url: docs/monitoring.md#nodegateflapping

  - name: a lasting warning alerts once for its check; a brief one, a muted one and a node that is out do not count
    interval: 1m
    input_series:
      - {series: 'nodegate_check_state{job="nodegate", instance="a", check="dns", state="warn"}', values: 1x40}
      - {series: 'nodegate_check_state{job="nodegate", instance="a", check="dns", state="fail"}', values: 0x40}
      - {series: 'nodegate_check_muted{job="nodegate", instance="a", check="dns"}', values: 0x40}
      - {series: 'nodegate_ready{job="nodegate", instance="a"}', values: 1x40}
      - {series: 'nodegate_check_state{job="nodegate", instance="b", check="dns", state="warn"}', values: 1x9 0x30}
      - {series: 'nodegate_check_state{job="nodegate", instance="b", check="dns", state="fail"}', values: 0x9 1x30}
      - {series: 'nodegate_check_muted{job="nodegate", instance="b", check="dns"}', values: 0x40}
      - {series: 'nodegate_ready{job="nodegate", instance="b"}', values: 1x40}
      - {series: 'nodegate_check_state{job="nodegate", instance="muted", check="dns", state="warn"}', values: 1x40}
      - {series: 'nodegate_check_state{job="nodegate", instance="muted", check="dns", state="fail"}', values: 0x40}
      - {series: 'nodegate_check_muted{job="nodegate", instance="muted", check="dns"}', values: 1x40}
      - {series: 'nodegate_ready{job="nodegate", instance="muted"}', values: 1x40}
      - {series: 'nodegate_check_state{job="nodegate", instance="out", check="dns", state="warn"}', values: 0x40}
      - {series: 'nodegate_check_state{job="nodegate", instance="out", check="dns", state="fail"}', values: 1x40}
      - {series: 'nodegate_check_muted{job="nodegate", instance="out", check="dns"}', values: 0x40}
      - {series: 'nodegate_ready{job="nodegate", instance="out"}', values: 0x40}
      - {series: 'nodegate_check_state{job="nodegate", instance="brief", check="dns", state="warn"}', values: 0x24 1x15}
      - {series: 'nodegate_check_state{job="nodegate", instance="brief", check="dns", state="fail"}', values: 0x40}
      - {series: 'nodegate_check_muted{job="nodegate", instance="brief", check="dns"}', values: 0x40}
      - {series: 'nodegate_ready{job="nodegate", instance="brief"}', values: 1x40}
    alert_rule_test:
      - {alertname: NodegateLastingWarning, eval_time: 25m, exp_alerts: []}
      - alertname: NodegateLastingWarning
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: nodegate, check: dns, severity: warning}
            exp_annotations:
              summary: The check dns has warned for 30 minutes on 2 of the nodes in service
              runbook_url: docs/monitoring.md#nodegatelastingwarning

  - name: a shared failure pages once for its check; a moment of it does not
    interval: 1m
    input_series:
      - {series: 'nodegate_shared_failure{job="nodegate", instance="a", check="port/80"}', values: 0 1x10}
      - {series: 'nodegate_shared_failure{job="nodegate", instance="b", check="port/80"}', values: 0 1x10}
      - {series: 'nodegate_shared_failure{job="nodegate", instance="a", check="ingress"}', values: 0x3 1 0x10}
    alert_rule_test:
      - {alertname: NodegateSharedFailure, eval_time: 2m, exp_alerts: []}
      - alertname: NodegateSharedFailure
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: nodegate, check: port/80, severity: critical}
            exp_annotations:
              summary: The check port/80 fails on 2 nodes, which stay in service because their peers do no better
              runbook_url: docs/monitoring.md#nodegatesharedfailure
