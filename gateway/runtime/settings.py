"""Settings. Flags beat PANE_* variables, which beat the config file."""

import argparse
import difflib
import math
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta

from gateway.engines.address import split_worker_url
from gateway.engines.signals import recording_of
from gateway.runtime.errors import UsageError

MIB = 1 << 20
Key = Annotated[str, Meta(pattern=r"\A[!-~]+\Z")]
HttpUrl = Annotated[str, Meta(pattern=r"\Ahttps?://[!-~]*[!-.0-~]\Z")]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]


class Settings(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    workers: Annotated[
        list[str],
        Meta(description="URL of a vLLM or SGLang server, with or without /v1; repeat the flag for more"),
    ] = []
    host: Annotated[str, Meta(description="address to listen on")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535, description="port to listen on; 0 picks a free one")] = 8090
    harness_port: Annotated[
        Annotated[int, Meta(ge=0, le=65535)] | None,
        Meta(
            description="a second port, which has only the model routes and demands a key; 0 picks a free one"
        ),
    ] = None
    harness_host: Annotated[
        str | None, Meta(description="address of the harness port, if not that of --host")
    ] = None
    db: Annotated[str, Meta(min_length=1, description="the SQLite file, created if missing")] = "pane.db"
    shards: Annotated[
        int, Meta(ge=1, le=256, description="gateways to run, on consecutive ports and with a database each")
    ] = 1
    front_port: Annotated[
        Annotated[int, Meta(ge=0, le=65535)] | None,
        Meta(description="with --shards: one port that answers the trainer for all; 0 picks a free one"),
    ] = None
    role: Annotated[
        Literal["gateway", "front"],
        Meta(
            description="gateway: serve rollouts; front: own the workers, and answer for the shards that join"
        ),
    ] = "gateway"
    join: Annotated[HttpUrl | None, Meta(description="URL of the front of which this gateway is a shard")] = (
        None
    )
    shard_url: Annotated[
        HttpUrl | None, Meta(description="where the front and harnesses reach this shard, if not at --host")
    ] = None
    model: Annotated[str | None, Meta(description="model name that replaces the harness's")] = None
    policy: Annotated[
        list[str], Meta(description="a model or adapter that is being trained; repeat the flag for more")
    ] = []
    fingerprint: Annotated[
        Literal["on", "off"],
        Meta(description="on: check a worker's weights before it serves again; off: trust them"),
    ] = "on"
    record: Annotated[
        list[str],
        Meta(
            description="also keep routed_experts, sampling_mask or top_logprobs=K; repeat the flag for more"
        ),
    ] = []
    weight_versions: Annotated[
        Literal["trainer", "engine"],
        Meta(
            description="trainer: versions are announced to Pane; engine: they are read from the workers' labels"
        ),
    ] = "trainer"
    logprobs_mode: Annotated[
        LogprobsMode | None, Meta(description="the vLLM workers' --logprobs-mode, recorded with each turn")
    ] = None
    sound_traces: Annotated[
        bool, Meta(description="list only the traces that can be trained whole, unless asked for all")
    ] = False

    admin_key: Annotated[Key | None, Meta(description="key that opens the trainer's routes")] = None
    api_key: Annotated[Key | None, Meta(description="key that opens the model routes of every session")] = (
        None
    )
    worker_key: Annotated[Key | None, Meta(description="key that Pane sends to the workers")] = None
    insecure: Annotated[bool, Meta(description="listen beyond loopback without PANE_ADMIN_KEY")] = False

    exact_tokens: Annotated[
        Literal["auto", "require", "off"],
        Meta(description="auto: send exact prompt ids where proved; require: refuse otherwise; off: never"),
    ] = "auto"
    old_reasoning: Annotated[
        Literal["keep", "template"],
        Meta(
            description="keep: the model sees its earlier reasoning; template: only where it would be rendered anyway"
        ),
    ] = "keep"
    audit_rate: Annotated[float, Meta(ge=0, le=1, description="share of bridges that are audited")] = 0.01
    bridge_timeout_s: Annotated[float, Meta(gt=0, description="longest wait for a prompt's ids")] = 20.0

    health_interval_s: Annotated[float, Meta(gt=0, description="time between checks of a worker")] = 2.0
    session_idle_s: Annotated[
        float,
        Meta(gt=0, description="silence after which a session stops counting as load; it keeps its worker"),
    ] = 600.0
    kv_share: Annotated[
        float, Meta(ge=0, le=16, description="share of each worker's KV cache to fill; 0 holds nothing back")
    ] = 1.0
    hold_timeout_s: Annotated[
        float, Meta(gt=0, description="longest time that a request waits for a worker")
    ] = 240.0
    pause_alarm_s: Annotated[
        float,
        Meta(gt=0, description="a pause longer than this is logged and raises an alarm"),
    ] = 180.0
    stream: Annotated[
        Literal["live", "whole"],
        Meta(description="live: pass events on at once; whole: hold a stream until its turn is complete"),
    ] = "live"
    cut_turns: Annotated[
        Literal["redo", "continue"],
        Meta(
            description="redo: sample a cut turn again; continue: go on from its tokens where that is sound"
        ),
    ] = "redo"
    stream_keepalive_s: Annotated[
        float, Meta(gt=0, description="time between keep-alives of a held stream")
    ] = 20.0
    turn_stall_s: Annotated[
        float,
        Meta(gt=0, description="silence after which a turn counts as stalled, beyond its prefill and queue"),
    ] = 120.0
    max_attempts: Annotated[
        int, Meta(ge=1, description="tries at a turn that the harness has not seen, the first included")
    ] = 4

    retention_s: Annotated[
        Annotated[float, Meta(gt=0)] | None, Meta(description="delete sessions unused for this long")
    ] = None
    retention_bytes: Annotated[
        Annotated[int, Meta(gt=0)] | None, Meta(description="delete sessions to stay under this size")
    ] = None

    max_body_bytes: Annotated[
        int,
        Meta(gt=0, description="largest model request or logprob check, also once decompressed"),
    ] = 128 * MIB
    max_messages: Annotated[int, Meta(gt=0, description="most messages in one request")] = 50_000
    max_tools: Annotated[int, Meta(gt=0, description="most tools in one request")] = 5_000
    max_choices: Annotated[
        int, Meta(gt=0, description="most choices in one request, over all its prompts")
    ] = 1024
    max_session_requests: Annotated[int, Meta(gt=0, description="most open requests of one session")] = 1024
    max_session_bytes: Annotated[
        int, Meta(gt=0, description="most space that one session may take in the store")
    ] = 4096 * MIB
    max_buffered_bytes: Annotated[
        int,
        Meta(gt=0, description="most memory for all request bodies together"),
    ] = 2048 * MIB
    max_backlog_bytes: Annotated[
        int,
        Meta(gt=0, description="size of the records that may wait for the disk before new requests are held"),
    ] = 256 * MIB
    overload_wait_s: Annotated[
        float, Meta(gt=0, description="how long a request waits for the recorder before a 503")
    ] = 30.0
    max_connections: Annotated[int, Meta(gt=0, description="most open client connections")] = 16_384
    receive_timeout_s: Annotated[float, Meta(gt=0, description="time for a request to arrive whole")] = 60.0
    tree_cache_bytes: Annotated[
        int,
        Meta(
            ge=0,
            description="the recorder's memory for live sessions' tokens; past half of it they are compressed, "
            "and past all of it reloaded from the store",
        ),
    ] = 1280 * MIB
    shutdown_timeout_s: Annotated[
        float, Meta(ge=0, description="time that running requests get to finish on SIGTERM")
    ] = 25.0
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], Meta(description="least severity that is logged")
    ] = "info"
    log_format: Annotated[
        Literal["text", "json"],
        Meta(description="text or json, one line an event"),
    ] = "text"
    stall_threshold_s: Annotated[
        float, Meta(ge=0.02, description="event-loop lag that counts as a stall")
    ] = 0.25
    stall_cooldown_s: Annotated[
        float, Meta(ge=0, description="least time between two dumps of a process's stacks")
    ] = 30.0
    max_backlog_s: Annotated[
        float,
        Meta(
            gt=0,
            description="how far the recorder may fall behind before /health fails and new requests are held",
        ),
    ] = 10.0


_FIELDS = {field.name: field for field in msgspec.structs.fields(Settings)}
_VARIABLES = {"PANE_WORKER": "workers"} | {f"PANE_{name.upper()}": name for name in _FIELDS}
_OTHER_VARIABLES = ("PANE_CONFIG", "PANE_URL", "PANE_FRONT_URL", "PANE_SESSION_ID")
# What Kubernetes sets for a service whose name begins with "pane", as NAME=VALUE.
_SERVICE_LINK = re.compile(r"\w*(_SERVICE_(HOST|PORT)|_PORT_\d+_|_PORT=\w+://)")


def is_key(name: str) -> bool:
    """Whether the setting is a secret. Secrets have no flag, since any user of the machine can read a command line."""
    return name.endswith("_key")


def flag_of(name: str) -> str:
    return "--worker" if name == "workers" else "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE.toml", help="read settings from this file")
    for name, field in _FIELDS.items():
        kind, meta = get_args(field.type)
        text = meta.description
        if is_key(name):
            continue
        if name == "workers":
            parser.add_argument("--worker", dest=name, action="extend", nargs="+", metavar="URL", help=text)
        elif name in ("policy", "record"):
            parser.add_argument(flag_of(name), action="extend", nargs="+", metavar="NAME", help=text)
        elif kind is bool:
            parser.add_argument(flag_of(name), action="store_const", const=True, help=text)
        else:
            default = "" if field.default is None else f" (default: {field.default})"
            choices = "{" + ",".join(get_args(kind)) + "}" if get_origin(kind) is Literal else None
            parser.add_argument(
                flag_of(name), metavar=choices or name.rpartition("_")[2].upper(), help=text + default
            )


def load_settings(
    flags: argparse.Namespace, environ: Mapping[str, str], defaults: Mapping[str, Any] | None = None
) -> Settings:
    values = dict(defaults or {})
    if path := flags.config or environ.get("PANE_CONFIG"):
        for name, value in _read_file(Path(path)).items():
            values[name] = _checked(name, value, f"{name} in {path}")
    for variable, name in _VARIABLES.items():
        if text := environ.get(variable, "").strip():
            values[name] = _checked(name, text, variable)
    for name in _FIELDS:
        if (value := getattr(flags, name, None)) is not None:
            values[name] = _checked(name, value, flag_of(name))
    settings = Settings(**values)
    if settings.api_key and settings.admin_key in (None, settings.api_key):
        raise UsageError(
            "PANE_API_KEY needs a PANE_ADMIN_KEY that differs from it, or agents could read the store"
        )
    if settings.harness_port is not None and not settings.admin_key:
        raise UsageError("--harness-port demands a key of every caller, so it needs PANE_ADMIN_KEY")
    if settings.harness_host is not None and settings.harness_port is None:
        raise UsageError("--harness-host needs --harness-port")
    if settings.join and (settings.workers or settings.role == "front"):
        raise UsageError(
            "a shard gets its workers from its front, so --join takes no --worker or --role front"
        )
    if settings.front_port is not None and (settings.shards < 2 or settings.join):
        raise UsageError(
            "--front-port starts a front for this host's own shards, so it needs --shards and no --join"
        )
    if settings.shards > 1 and (settings.role == "front" or settings.shard_url):
        raise UsageError("--role front and --shard-url are for a single gateway, not for --shards")
    return settings


def misspelt_variables(environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each PANE_* variable that nothing reads, with the one that was probably meant."""
    known = [variable.removeprefix("PANE_") for variable in (*_VARIABLES, *_OTHER_VARIABLES)]
    for variable, value in environ.items():
        prefix, _, name = variable.partition("_")
        if prefix == "PANE" and name not in known and not _SERVICE_LINK.match(f"{variable}={value}"):
            for near in difflib.get_close_matches(name.upper(), known, 1, cutoff=0.75):
                yield variable, f"PANE_{near}"


def _read_file(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the config file {path}: {error}") from error
    values = {"workers" if key == "worker" else key.replace("-", "_"): value for key, value in table.items()}
    check_names(values, str(path))
    return values


def check_names(names: Iterable[str], source: str) -> None:
    for name in names:
        if name not in _FIELDS:
            hint = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(name, _FIELDS, 1))
            raise UsageError(f"unknown setting {name!r} in {source}{hint}")


def _checked(name: str, value: Any, source: str) -> Any:
    if name in ("workers", "policy", "record") and isinstance(value, str):
        value = value.replace(",", " ").split()
    try:
        checked = msgspec.convert(value, _FIELDS[name].type, strict=False)
        if isinstance(checked, float) and not math.isfinite(checked):
            raise ValueError("Expected a finite number")
        if name == "workers":
            for url in checked:
                split_worker_url(url)
        if name == "record":
            recording_of(checked)
    except ValueError as error:
        shown = "" if name == "workers" or is_key(name) else f" ({value!r})"
        raise UsageError(f"bad value for {source}{shown}: {error}") from error
    return checked
