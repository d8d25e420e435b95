# Pane beside a trainer. It starts before the trainer and stops after it. Needs Kubernetes 1.29 or newer.
apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false  # a Service named pane would set PANE_PORT to a URL
      terminationGracePeriodSeconds: 70  # shared: 30 for the trainer, then 40 for Pane
      securityContext: {fsGroup: 10001}
      initContainers:
        - name: pane
          restartPolicy: Always
          image: pane:0.1.0
          env:
            - name: PANE_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: pane, key: admin-key}}
            - {name: PANE_WORKERS, value: "http://vllm-0.vllm:8000,http://vllm-1.vllm:8000"}
          ports: [{name: http, containerPort: 8090}]
          volumeMounts: [{name: data, mountPath: /data}, {name: scratch, mountPath: /tmp}]
          resources:
            requests: {cpu: "2", memory: 4Gi}  # no CPU limit: throttling stalls the event loops
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 300
          # Any answer passes. /health is 503 on a full disk, when a restart would lose the turns held in memory.
          livenessProbe:
            exec:
              command:
                - python
                - -c
                - |
                  import http.client, os
                  relay = http.client.HTTPConnection("127.0.0.1", int(os.environ["PANE_PORT"]))
                  relay.request("GET", "/health")
                  relay.getresponse()
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 4
      containers:
        - name: trainer
          image: your-trainer:1
          env:
            - {name: PANE_URL, value: "http://127.0.0.1:8090"}
            - name: PANE_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: pane, key: admin-key}}
      volumes:
        - {name: scratch, emptyDir: {}}
        - name: data
          emptyDir: {}  # ends with the pod
