global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: pane
    authorization:
      credentials_file: /run/secrets/pane_admin_key
    static_configs:
      - targets: ["pane:8090"]  # each shard by its own address, never through nginx
