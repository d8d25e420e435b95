# Three shards, which join the front. To change their number, see docs/shards.md.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pane
spec:
  replicas: 3
  serviceName: pane-shards
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: pane}
  template:
    metadata:
      labels: {app: pane}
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
            - {name: PANE_JOIN, value: "http://pane-front:8090"}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            # Every base_url begins with this, so harnesses must reach it. Unlike the pod's IP, it outlives the pod.
            - {name: PANE_SHARD_URL, value: "http://$(POD_NAME).pane-shards.$(POD_NAMESPACE).svc:8090"}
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
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
      volumes:
        - {name: scratch, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        storageClassName: local-path  # any class of local disks or block devices; Pane refuses NFS and the like
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: pane-shards
spec:
  clusterIP: None
  selector: {app: pane}
  publishNotReadyAddresses: true  # an unready shard alone has its sessions, and must still hear a pause
  ports: [{name: http, port: 8090}]
