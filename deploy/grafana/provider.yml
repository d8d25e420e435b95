apiVersion: 1
providers:
  - name: Pane
    type: file
    options:
      path: /etc/grafana/dashboards
