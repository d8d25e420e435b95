# A patch for shards behind nginx, where each watches the workers itself.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pane
spec:
  template:
    spec:
      containers:
        - name: pane
          env:
            - {name: PANE_WORKERS, value: "http://vllm-0.vllm:8000,http://vllm-1.vllm:8000"}
            - {name: PANE_KV_SHARE, value: "0.333"}  # 1 / replicas, since all use the same workers
            - {name: PANE_JOIN, $patch: delete}
            - {name: PANE_SHARD_URL, $patch: delete}
