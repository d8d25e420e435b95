groups:
  - name: pane
    rules:
      - alert: PaneDown
        expr: up{job="pane"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped. It is down, its relay is stalled, or the key is wrong."
      - alert: PaneShardDown
        expr: pane_shard_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} does not answer {{ $labels.instance }}. Its rollouts are out of reach."
      - alert: PaneNotRecording
        expr: pane_recorder_up == 0 or pane_recorder_backlog_seconds > 10
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }}{{ with $labels.shard }}/{{ . }}{{ end }} is not committing turns. Look at its disk; a restart loses what it holds."
      - alert: PaneNoWorker
        expr: max by (instance) (pane_worker_in_service) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no worker in service."
      - alert: PanePausedTooLong
        expr: pane_pause_alarm == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is still paused. The trainer may have died during a weight sync."
      - alert: PaneLogprobCheckFailed
        # The series begins with the first failure, which increase() alone would miss.
        expr: |
          increase(pane_logprob_checks_total{ok="false"}[15m]) > 0
          or (pane_logprob_checks_total{ok="false"} > 0 unless pane_logprob_checks_total{ok="false"} offset 15m)
        labels: {severity: warning}
        annotations:
          summary: "The trainer's logprobs differ from the sampler's: {{ $labels.cause }}."
      - alert: PaneWorkerUnhealthy
        expr: pane_worker_healthy == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.worker }} fails the checks of {{ $labels.instance }}."
      - alert: PaneUntrainableTurns
        expr: |
          sum by (instance, shard) (rate(pane_untrainable_turns_total[10m]))
          / sum by (instance, shard) (rate(pane_turns_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the turns on {{ $labels.instance }}{{ with $labels.shard }}/{{ . }}{{ end }} cannot be trained on."
      - alert: PaneServerErrors
        expr: |
          sum by (instance, shard) (rate(pane_requests_total{side="harness", status=~"5.."}[5m]))
          / sum by (instance, shard) (rate(pane_requests_total{side="harness"}[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of model requests to {{ $labels.instance }}{{ with $labels.shard }}/{{ . }}{{ end }} get a 5xx."
      - alert: PaneExchangesSetAside
        expr: increase(pane_set_aside_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}{{ with $labels.shard }}/{{ . }}{{ end }} could not read some exchanges. `pane db stats` gives the causes."
      - alert: PaneVersionUnknown
        expr: pane_worker_version_unknown > 0
        labels: {severity: critical}
        annotations:
          summary: "The weights of {{ $labels.worker }} changed unannounced, so its turns are untrainable."
      - alert: PaneStalling
        expr: sum by (instance, shard, process, kind) (increase(pane_stalls_total[10m])) > 3
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.process }} of {{ $labels.instance }}{{ with $labels.shard }}/{{ . }}{{ end }} is often {{ $labels.kind }}. See `pane stalls`."
      - alert: PaneProcessRestarted
        expr: increase(pane_process_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.process }} of {{ $labels.instance }}{{ with $labels.shard }}/{{ . }}{{ end }} died and was restarted."
      - alert: PaneRetentionUnmet
        expr: pane_retention_unmet_bytes > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Open sessions keep the store of {{ $labels.instance }}{{ with $labels.shard }}/{{ . }}{{ end }} over retention_bytes."
