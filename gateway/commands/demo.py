"""`pane demo`: tool-using rollouts through the real gateway, in front of simulated workers."""

import argparse
import itertools
import json
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import httpx

from gateway.client import PaneError
from gateway.commands import demo_training
from gateway.commands.demo_agent import Json, turns
from gateway.runtime.errors import UsageError
from gateway.runtime.local import LocalGateway
from gateway.simulator import Options, Simulator, running

WORKERS, ROLLOUTS, TURNS = 2, 8, 12
SESSIONS = [f"demo-{number}" for number in range(ROLLOUTS)]
MODEL = Options(tool_turns=TURNS - 1, reply_words=8, noncanonical=0.004, tap=False)

# A column of the report, and the flags of its gateway. The last is the one shown in detail and kept.
SETUPS: dict[str, list[str]] = {"off": ["--exact-tokens=off"], "on": []}


@dataclass(slots=True)
class DemoResult:
    gateway: LocalGateway
    workers: list[Simulator]
    traces: list[Json]
    samples: list[Json]


class Interruption:
    """Defers a signal until between two steps. An exception inside a step could orphan a starting process."""

    def __init__(self) -> None:
        self.signum = 0
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(signum, self._note)

    def _note(self, signum: int, _: object) -> None:
        self.signum = signum

    def exit_if_signalled(self) -> None:
        if self.signum:
            raise SystemExit(128 + self.signum)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep", action="store_true", help="add a made-up training run, and stay up until Ctrl-C"
    )


def run(arguments: argparse.Namespace) -> None:
    interruption = Interruption()
    print(
        f"Running {ROLLOUTS} rollouts of {TURNS} turns on {WORKERS} simulated workers, twice ...", flush=True
    )
    with ExitStack() as stack:
        try:
            outcomes = {name: _run_setup(flags, stack, interruption) for name, flags in SETUPS.items()}
            *_, shown = outcomes.values()
            if arguments.keep:
                print(f"Adding a made-up training run of {demo_training.STEPS} steps ...", flush=True)
                demo_training.fill(
                    shown.gateway.url, shown.workers, MODEL.model, interruption.exit_if_signalled
                )
        except (httpx.HTTPError, PaneError, UsageError) as error:
            interruption.exit_if_signalled()  # Ctrl-C reaches the gateway too, and may stop it first
            raise UsageError(f"the demo failed: {error}") from error
        sections = (_table(outcomes), _mask_glimpse(shown), _next_steps(shown, arguments.keep))
        print("".join(f"\n{line}" for section in sections for line in (*section, "")), end="", flush=True)
        while arguments.keep and not interruption.signum:
            if shown.gateway.process.poll() is not None and not interruption.signum:
                raise UsageError(f"the gateway stopped:\n{shown.gateway.log_path.read_text()}")
            time.sleep(0.05)


def _run_setup(flags: Sequence[str], stack: ExitStack, interruption: Interruption) -> DemoResult:
    """Each setup has workers of its own, so that none finds the prefix cache warm."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pane-demo-")))
    workers = [stack.enter_context(running(MODEL)) for _ in range(WORKERS)]
    gateway = stack.enter_context(LocalGateway(folder, [worker.url for worker in workers], *flags))
    outcome = DemoResult(gateway, workers, traces=[], samples=[])
    with httpx.Client(base_url=gateway.url, timeout=30, trust_env=False, verify=False) as http:
        for number, session_id in enumerate(SESSIONS):
            interruption.exit_if_signalled()
            list(turns(http, session_id, MODEL.model, task=number, seed=number, stream=number % 2 == 1))
            outcome.traces += http.get(f"/sessions/{session_id}/traces").raise_for_status().json()
            outcome.samples += http.get(f"/sessions/{session_id}/samples").raise_for_status().json()
    return outcome


def _figures(outcome: DemoResult) -> dict[str, str]:
    traces, samples = outcome.traces, outcome.samples
    prompt_tokens = sum(trace["token_counts"]["prompt"] for trace in traces)
    return {
        "turns": f"{len(traces):,}",
        "trainable turns": f"{sum(trace['trainable'] for trace in traces):,}",
        "prefix breaks": f"{sum(trace['prefix_break'] is not None for trace in traces):,}",
        "samples": f"{len(samples):,}",
        "tokens, turn by turn": f"{sum(sum(trace['token_counts'].values()) for trace in traces):,}",
        "packed tokens": f"{sum(len(sample['token_ids']) for sample in samples):,}",
        "trained tokens": f"{sum(sum(sample['loss_mask']) for sample in samples):,}",
        "prefix cache hits": f"{sum(trace['cached_tokens'] or 0 for trace in traces) / prompt_tokens:.1%}",
    }


def _table(outcomes: dict[str, DemoResult]) -> Iterator[str]:
    columns = {name: _figures(outcome) for name, outcome in outcomes.items()}
    yield f"  {'exact tokens':<20}" + "".join(f"{name:>14}" for name in columns)
    for label in next(iter(columns.values())):
        yield f"  {label:<20}" + "".join(f"{figures[label]:>14}" for figures in columns.values())
    yield ""
    yield "Turns whose tokens extend each other pack into one sample. A prefix break starts another:"
    yield "there the worker wrote an earlier reply into the prompt with other tokens than it had sampled."
    yield "With exact tokens on, the default, Pane gives the worker the sampled tokens themselves."


def _mask_glimpse(outcome: DemoResult, stretches: int = 4) -> Iterator[str]:
    sample = max(outcome.samples, key=lambda sample: len(sample["trace_ids"]))
    packed, length = len(sample["trace_ids"]), len(sample["token_ids"])
    yield f"A sample of {sample['session_id']} packs {packed} turns into {length:,} tokens. It begins:"
    yield "  tokens     mask  text"
    start = 0
    for mask, stretch in itertools.islice(itertools.groupby(sample["loss_mask"]), stretches):
        end = start + len(list(stretch))
        text = outcome.workers[0].tokenizer.decode(sample["token_ids"][start:end]).replace("\n", "\\n")
        shortened = text if len(text) <= 75 else f"{text[:35]} ... {text[-35:]}"
        yield f"  {f'{start}-{end - 1}':<11}{mask:>4}  {shortened}"
        start = end


def _next_steps(outcome: DemoResult, keep: bool) -> Iterator[str]:
    url = outcome.gateway.url if keep else "$URL"
    hello = json.dumps({"model": MODEL.model, "messages": [{"role": "user", "content": "Hello"}]})
    if keep:
        yield f"The gateway is at {url} until Ctrl-C, which also deletes its data. Explore it:"
    else:
        yield "`pane demo --keep` (or `make demo ARGS=--keep`) stays up and prints these with its URL:"
    yield f"  {url}/ui"
    yield f"  pane status --url {url}"
    yield f"  pane status --url {url} --by weight_version --has untrainable"
    yield f"  pane show --url {url} {SESSIONS[0]}"
    yield f'  curl "{url}/sessions?has=reward&sort=reward&limit=3"'
    yield f"  curl {url}/sessions/{SESSIONS[0]}/samples"
    yield f'  curl "{url}/sessions/{SESSIONS[0]}/traces?limit=1"'
    yield f"  curl {url}/admin/workers"
    yield f"  curl {url}/sessions/mine/v1/chat/completions -H 'Content-Type: application/json' \\"
    yield f"    -d '{hello}'"
