rule_files: [../../deploy/alerts.yml]
tests:
  - name: a short backlog is quiet and a lasting one is not
    interval: 1m
    input_series:
      - {series: 'pane_recorder_up{instance="a"}', values: 1x8}
      - {series: 'pane_recorder_backlog_seconds{instance="a"}', values: 0 12 0 0 30 90 150 210}
    alert_rule_test:
      - {eval_time: 1m, alertname: PaneNotRecording, exp_alerts: []}
      - eval_time: 6m
        alertname: PaneNotRecording
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: a is not committing turns. Look at its disk; a restart loses what it holds.
  - name: one worker in service is enough
    interval: 1m
    input_series:
      - {series: 'pane_worker_in_service{instance="a", worker="1"}', values: 0x10}
      - {series: 'pane_worker_in_service{instance="a", worker="2"}', values: 1x4 0x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: PaneNoWorker, exp_alerts: []}
      - eval_time: 8m
        alertname: PaneNoWorker
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: a has no worker in service.}
  - name: the very first failed check fires, and then clears
    interval: 1m
    input_series:
      - {series: 'pane_logprob_checks_total{ok="true", cause="none"}', values: 1+1x40}
      - {series: 'pane_logprob_checks_total{ok="false", cause="drift"}', values: _x5 1x35}
    alert_rule_test:
      - {eval_time: 4m, alertname: PaneLogprobCheckFailed, exp_alerts: []}
      - eval_time: 6m
        alertname: PaneLogprobCheckFailed
        exp_alerts:
          - exp_labels: {severity: warning, ok: "false", cause: drift}
            exp_annotations: {summary: "The trainer's logprobs differ from the sampler's: drift."}
      - {eval_time: 30m, alertname: PaneLogprobCheckFailed, exp_alerts: []}
  - name: untrainable turns count against all turns of their own shard
    interval: 1m
    input_series:
      - {series: 'pane_turns_total{instance="a", status="complete"}', values: 0+100x30}
      - {series: 'pane_untrainable_turns_total{instance="a", cause="bad_logprob"}', values: 0+10x30}
      - {series: 'pane_turns_total{instance="b", status="complete"}', values: 0+100x30}
      - {series: 'pane_untrainable_turns_total{instance="b", cause="bad_logprob"}', values: 0+1x30}
    alert_rule_test:
      - eval_time: 25m
        alertname: PaneUntrainableTurns
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: 10% of the turns on a cannot be trained on.}
  - name: behind a front, healthy shards do not hide one that is bad or down
    interval: 1m
    input_series:
      - {series: 'pane_turns_total{instance="f", shard="s1", status="complete"}', values: 0+100x30}
      - {series: 'pane_untrainable_turns_total{instance="f", shard="s1", cause="bad_logprob"}', values: 0+10x30}
      - {series: 'pane_turns_total{instance="f", shard="s2", status="complete"}', values: 0+900x30}
      - {series: 'pane_shard_up{instance="f", shard="s1"}', values: 1x30}
      - {series: 'pane_shard_up{instance="f", shard="s3"}', values: 1 0 1x8 0x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: PaneShardDown, exp_alerts: []}
      - eval_time: 25m
        alertname: PaneShardDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: f, shard: s3}
            exp_annotations: {summary: Shard s3 does not answer f. Its rollouts are out of reach.}
      - eval_time: 25m
        alertname: PaneUntrainableTurns
        exp_alerts:
          - exp_labels: {severity: warning, instance: f, shard: s1}
            exp_annotations: {summary: 10% of the turns on f/s1 cannot be trained on.}
