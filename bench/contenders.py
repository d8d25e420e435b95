"""The gateways under test, and how each is started."""

import grp
import os
import pwd
import re
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from bench import install


@dataclass(frozen=True)
class Site:
    """Where one run of a gateway listens, forwards and writes."""

    port: int
    metrics_port: int
    upstream_port: int
    scratch: Path

    @property
    def worker_url(self) -> str:
        return f"http://127.0.0.1:{self.upstream_port}"

    @property
    def database(self) -> Path:
        return self.scratch / "traces.db"


@dataclass(frozen=True)
class Contender:
    name: str
    command: Callable[[Site], list[str]]
    # One that records asks for ids and logprobs itself, and serves /sessions.
    records: bool = False
    # Its flush returns only when all is stored, and it packs samples.
    is_pane: bool = False
    # It must send every turn but a session's first as exact prompt ids.
    bridges: bool = False


_NGINX_CONFIG = """
daemon off;
master_process off;
user {user} {group};
pid nginx.pid;
events {{ worker_connections 8192; }}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    client_max_body_size 64m;
    client_body_buffer_size 8m;
    keepalive_requests 1000000;
    upstream engine {{ server 127.0.0.1:{site.upstream_port}; keepalive 512; keepalive_requests 1000000; }}
    server {{
        listen 127.0.0.1:{site.port} backlog=4096;
        location / {{
            proxy_pass http://engine;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_buffering off;
            proxy_buffer_size 64k;
            proxy_buffers 4 64k;
        }}
    }}
}}
"""


def _nginx(site: Site) -> list[str]:
    config = site.scratch / "nginx.conf"
    # Run as root, nginx looks for a group "nobody", which Debian lacks.
    user, group = pwd.getpwuid(os.getuid()).pw_name, grp.getgrgid(os.getgid()).gr_name
    config.write_text(_NGINX_CONFIG.format(site=site, user=user, group=group))
    return [str(install.nginx()), "-p", str(site.scratch), "-c", str(config), "-e", "stderr"]


def _vllm_router(site: Site) -> list[str]:
    return [
        str(install.python_program("vllm-router", "0.1.17")),
        *("--host", "127.0.0.1", "--port", str(site.port)),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(site.metrics_port)),
        *("--worker-urls", site.worker_url, "--policy", "round_robin"),
        *("--worker-startup-check-interval", "1", "--log-level", "warning"),
    ]


def _rllm_model_gateway(site: Site) -> list[str]:
    return [
        str(install.python_program("rllm-model-gateway", "0.1.0")),
        *("--host", "127.0.0.1", "--port", str(site.port), "--worker", f"{site.worker_url}/v1"),
        *("--store", "sqlite", "--db-path", str(site.database), "--log-level", "warning"),
    ]


def _pane(flags: list[str], site: Site) -> list[str]:
    return [
        *(sys.executable, "-m", "gateway", "serve", "--worker", site.worker_url),
        *("--host", "127.0.0.1", "--port", str(site.port), "--db", str(site.database), *flags),
    ]


def pane(flags: str = "") -> Contender:
    command = partial(_pane, shlex.split(flags))
    bridges = not re.search(r"--exact-tokens[ =]+off", flags)
    return Contender(f"pane {flags}".strip(), command, records=True, is_pane=True, bridges=bridges)


def from_checkout(contender: Contender, checkout: Path) -> Contender:
    """The same Pane, run from another checkout, such as that of the last release."""

    def command(site: Site) -> list[str]:
        python, *arguments = contender.command(site)
        return ["env", f"PYTHONPATH={checkout.resolve()}", python, "-P", *arguments]

    return replace(contender, name=f"{contender.name} in {checkout.name}", command=command)


VLLM_ROUTER = Contender("vllm-router", _vllm_router)
RLLM_MODEL_GATEWAY = Contender("rllm-model-gateway", _rllm_model_gateway, records=True)
CONTENDERS = {
    **{peer.name: peer for peer in [Contender("nginx", _nginx), VLLM_ROUTER, RLLM_MODEL_GATEWAY]},
    "pane-off": pane("--exact-tokens off"),
    "pane": pane(),
}
