FROM python:3.13-slim

WORKDIR /src
COPY deploy/requirements.txt ./
RUN python -m venv /opt/pane && /opt/pane/bin/pip install --no-cache-dir --only-binary :all: -r requirements.txt
COPY pyproject.toml README.md ./
COPY gateway gateway
COPY probes probes
COPY storage storage
RUN /opt/pane/bin/pip install --no-cache-dir --no-deps . && /opt/pane/bin/pip check
RUN install -d -o 10001 -g 10001 /data

# On this address Pane refuses to start without PANE_ADMIN_KEY.
ENV PATH=/opt/pane/bin:$PATH PANE_HOST=0.0.0.0 PANE_PORT=8090 PANE_DB=/data/pane.db PANE_LOG_FORMAT=json
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8090
HEALTHCHECK --interval=15s --timeout=10s --start-period=60s \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['PANE_PORT'])); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["pane"]
CMD ["serve"]
