# The trainer's one address, http://pane-front:8090. Its store holds the workers, their versions and the list of shards.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pane-front
spec:
  replicas: 1  # two fronts would be two fleets
  serviceName: pane-front
  selector:
    matchLabels: {app: pane-front}
  template:
    metadata:
      labels: {app: pane-front}
    spec:
      enableServiceLinks: false  # a Service named pane would set PANE_PORT to a URL
      terminationGracePeriodSeconds: 40
      securityContext: {fsGroup: 10001}
      containers:
        - name: pane
          image: pane:0.1.0
          env:
            - name: PANE_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: pane, key: admin-key}}
            - {name: PANE_ROLE, value: front}
            - {name: PANE_WORKERS, value: "http://vllm-0.vllm:8000,http://vllm-1.vllm:8000"}
          ports: [{name: http, containerPort: 8090}]
          volumeMounts: [{name: data, mountPath: /data}, {name: scratch, mountPath: /tmp}]
          resources:
            requests: {cpu: "2", memory: 2Gi}  # no CPU limit: throttling stalls the event loops
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          # No probe asks for a 200: /health fails while any shard is down, and shards need the front to come up.
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
            failureThreshold: 300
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
      volumes:
        - {name: scratch, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        storageClassName: local-path  # any class of local disks or block devices; Pane refuses NFS and the like
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: pane-front
spec:
  selector: {app: pane-front}
  ports: [{name: http, port: 8090}]
