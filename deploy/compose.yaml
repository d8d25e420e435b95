# Pane before one vLLM server, with Prometheus and Grafana. See docs/deployment.md.
name: pane

services:
  pane:
    build: ..
    environment:
      PANE_ADMIN_KEY: ${PANE_ADMIN_KEY:?set it to a long random string}
      PANE_WORKERS: http://vllm:8000
      PANE_LOGPROBS_MODE: processed_logprobs
    ports: ["127.0.0.1:8090:8090"]
    volumes: ["pane:/data"]
    cap_drop: [ALL]
    stop_grace_period: 40s
    restart: unless-stopped

  # No port is published: the routes that development mode opens take no key.
  vllm:
    image: vllm/vllm-openai:v0.32.0
    command:
      - ${MODEL:-Qwen/Qwen3-0.6B}
      - --enable-prefix-caching
      - --enable-prompt-tokens-details
      - --enable-auto-tool-choice
      - --tool-call-parser=${TOOL_CALL_PARSER:-hermes}
      - --logprobs-mode=processed_logprobs
    environment:
      VLLM_SERVER_DEV_MODE: "1"
    volumes: ["models:/root/.cache/huggingface"]
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    secrets: [pane_admin_key]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to a password for the user admin}
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/pane.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/pane.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/pane.json:ro
    restart: unless-stopped

secrets:
  pane_admin_key:
    environment: PANE_ADMIN_KEY

volumes:
  pane:
  models:
  prometheus:
