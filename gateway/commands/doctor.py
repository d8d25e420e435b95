"""`pane doctor`: what a worker supports, and which flag adds what is missing."""

import argparse
import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from gateway.commands.keys import key_from
from gateway.engines.client import EngineError
from gateway.engines.protocol import Engine, Finding
from gateway.engines.registry import engine_at, recognised
from gateway.engines.trials import TRIALS
from gateway.exact.self_test import TemplateProofs
from gateway.exact.turn_boundary import Declined
from gateway.runtime.errors import UsageError

VERDICTS = {True: "yes", False: "no", None: "unknown"}


async def _exact_tokens(engine: Engine) -> Finding:
    proofs = TemplateProofs(engine.renderer(None))
    try:
        await proofs.marker()
    except Declined as error:
        return Finding(False, str(error), engine.diagnosis.if_ids_are_ignored)
    faults = await proofs.self_test()
    if any(faults.values()):
        detail = "; ".join(f"{name}: {fault or 'proved'}" for name, fault in faults.items())
        return Finding(False, detail, engine.diagnosis.if_template_fails)
    detail = f"proved for {' and '.join(faults)}"
    if await proofs.needs_token_route():
        detail += ", by the token route, which gives a stream's events only at its end"
    elif (await proofs.misread(b"{}")).streamed:
        detail += "; a stream after kept reasoning comes only at its end, or the parser would be misled"
    return Finding(True, detail)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--worker",
        required=True,
        metavar="URL",
        help="a vLLM or SGLang server; PANE_WORKER_KEY holds its API key, if any",
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        engine = engine_at(arguments.worker, key_from("PANE_WORKER_KEY"))
    except ValueError as error:
        raise UsageError(f"bad value for --worker: {error}") from error
    return asyncio.run(_examine(engine))


async def _examine(engine: Engine) -> int:
    """Prints each finding as it comes. The status is 1 if something is lacking or a check could not run."""
    engine = await recognised(engine)
    try:
        model = next(iter(await engine.monitor.models()))
    except EngineError as error:
        hint = "; set PANE_WORKER_KEY to its API key" if error.status in (401, 403) else ""
        raise UsageError(f"cannot examine the worker {engine.client.url}: {error}{hint}") from error
    print(f"{engine.client.url} serves {model}", flush=True)
    paused = await engine.weights.is_paused()
    status = 0
    generating = {**TRIALS, "exact tokens": _exact_tokens}
    checks: dict[str, Callable[[], Awaitable[Finding]]] = {
        name: partial(trial, engine) for name, trial in generating.items()
    }
    checks |= {name: partial(check, engine.client) for name, check in engine.diagnosis.reading.items()}
    for name, check in checks.items():
        if paused and name in generating:  # a paused engine would queue the call without a word
            finding, status = Finding(None, "the worker is paused"), 1
        else:
            try:
                finding = await check()
            except EngineError as error:
                finding, status = Finding(None, str(error)), 1
        if finding.supported is False:
            status = 1
        print(f"  {name:<24}{VERDICTS[finding.supported]:<9}{finding.detail}", flush=True)
        if finding.remedy:
            print(f"  {'':<24}{'fix:':<9}{finding.remedy}", flush=True)
    return status
