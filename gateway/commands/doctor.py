"""`pane doctor`: what a worker supports, and which flag adds what is missing."""

import argparse
import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from gateway.commands.keys import key_from
from gateway.engines.address import split_worker_url
from gateway.engines.client import Engine, EngineError
from gateway.engines.vllm import diagnosis
from gateway.engines.vllm.diagnosis import Finding
from gateway.exact.self_test import TemplateProofs
from gateway.exact.turn_boundary import Declined
from gateway.http.pool import bearer
from gateway.runtime.errors import UsageError

Check = Callable[[Engine], Awaitable[Finding]]


async def _exact_tokens(engine: Engine) -> Finding:
    template = TemplateProofs(engine)
    try:
        await template.marker()
    except Declined as error:
        return Finding(False, str(error), diagnosis.NEWER_VLLM)
    faults = await template.self_test()
    if any(faults.values()):
        detail = "; ".join(f"{name}: {fault or 'proved'}" for name, fault in faults.items())
        return Finding(
            False, detail, "start vLLM with a --chat-template that renders each message in its place"
        )
    return Finding(True, f"proved for {' and '.join(faults)}")


GENERATING: dict[str, Check] = {
    "token ids": diagnosis.token_ids,
    "logprobs": diagnosis.logprobs,
    "streamed tool-call ids": diagnosis.streamed_tool_call_ids,
    "cached-token usage": diagnosis.cached_token_usage,
    "exact tokens": _exact_tokens,
}
READING: dict[str, Check] = {
    "pause": partial(diagnosis.serves_post, path="/pause"),
    "cache reset": partial(diagnosis.serves_post, path="/reset_prefix_cache"),
    "logprobs mode": diagnosis.logprobs_mode,
}
VERDICTS = {True: "yes", False: "no", None: "unknown"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--worker",
        required=True,
        metavar="URL",
        help="a vLLM server; PANE_WORKER_KEY holds its API key, if any",
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        url, api_path = split_worker_url(arguments.worker)
    except ValueError as error:
        raise UsageError(f"bad value for --worker: {error}") from error
    headers = bearer(key_from("PANE_WORKER_KEY"))
    return asyncio.run(_examine(Engine(url, api_path, headers)))


async def _examine(engine: Engine) -> int:
    """Prints each finding as it comes. The status is 1 if something is lacking or a check could not run."""
    try:
        model = await diagnosis.served_model(engine)
    except EngineError as error:
        hint = "; set PANE_WORKER_KEY to its API key" if error.status in (401, 403) else ""
        raise UsageError(f"cannot examine the worker {engine.url}: {error}{hint}") from error
    print(f"{engine.url} serves {model.id}", flush=True)
    paused = await diagnosis.is_paused(engine)
    status = 0
    for name, check in (GENERATING | READING).items():
        if paused and name in GENERATING:  # a paused engine would queue the call without a word
            finding, status = Finding(None, "the worker is paused"), 1
        else:
            try:
                finding = await check(engine)
            except EngineError as error:
                finding, status = Finding(None, str(error)), 1
        if finding.supported is False:
            status = 1
        print(f"  {name:<24}{VERDICTS[finding.supported]:<9}{finding.detail}", flush=True)
        if finding.remedy:
            print(f"  {'':<24}{'fix:':<9}{finding.remedy}", flush=True)
    return status
