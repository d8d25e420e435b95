global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: pane
    authorization:
      credentials_file: /run/secrets/pane_admin_key
    static_configs:
      - targets: ["pane:8090"]  # the gateway or the front; with no front, each shard, never nginx
