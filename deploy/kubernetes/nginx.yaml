# The harnesses' one address, http://pane:8080. It runs deploy/nginx.conf with the addresses of this cluster.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pane-nginx
spec:
  replicas: 2
  selector:
    matchLabels: {app: pane-nginx}
  template:
    metadata:
      labels: {app: pane-nginx}
    spec:
      terminationGracePeriodSeconds: 300  # lets running replies end
      containers:
        - name: nginx
          image: nginx:1.31-alpine
          env:
            - {name: SHARDS, value: "3"}
          workingDir: /tmp
          command:
            - sh
            - -ec
            - |
              awk -v shards="$SHARDS" '
                $1 == "server" && /max_fails/ {
                  while (written < shards) print "server pane-" written++ ":8090 max_fails=0;"
                  next
                }
                $1 == "listen" { sub(/127.0.0.1:/, "") }
                $1 == "worker_processes" { $2 = "2;" }
                { print }
              ' /config/nginx.conf >nginx.conf
              exec nginx -e stderr -p "$PWD" -c nginx.conf -g "daemon off;"
          ports: [{name: http, containerPort: 8080}]
          volumeMounts:
            - {name: config, mountPath: /config}
            - {name: scratch, mountPath: /tmp}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          securityContext:
            runAsUser: 101
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          readinessProbe:
            httpGet: {path: /health, port: http}
      volumes:
        - {name: config, configMap: {name: pane-nginx}}
        - {name: scratch, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: pane
spec:
  selector: {app: pane-nginx}
  ports: [{name: http, port: 8080}]
# A Service for each shard gives it an address that outlives its pod, so nginx's hash ring never changes.
# An unready shard stays reachable: it alone has its sessions, and it must still hear a pause.
---
apiVersion: v1
kind: Service
metadata:
  name: pane-0
spec:
  selector: {statefulset.kubernetes.io/pod-name: pane-0}
  publishNotReadyAddresses: true
  ports: [{name: http, port: 8090}]
---
apiVersion: v1
kind: Service
metadata:
  name: pane-1
spec:
  selector: {statefulset.kubernetes.io/pod-name: pane-1}
  publishNotReadyAddresses: true
  ports: [{name: http, port: 8090}]
---
apiVersion: v1
kind: Service
metadata:
  name: pane-2
spec:
  selector: {statefulset.kubernetes.io/pod-name: pane-2}
  publishNotReadyAddresses: true
  ports: [{name: http, port: 8090}]
