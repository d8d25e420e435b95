"""The frameworks' recipes of docs/harnesses.md as they stand there, and the figures in its table."""

import json
import os
import re
import subprocess
import sys

import pytest

from gateway.simulator import Options, running
from tests.support.examples import ROOT, examples
from tests.support.loopback import bring_up_loopback, other_interfaces

PYTHON = ROOT / ".cache/frameworks/bin/python"
RECIPES = {each.heading: each.code for each in examples() if each.page == "harnesses.md"}
RECIPES["smolagents, with its defaults"] = (
    RECIPES["smolagents"].replace(", extra_body=keep_stop", "").replace(", step_callbacks=[keep_reply]", "")
)
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OTEL_SDK_DISABLED": "true",
}


def calling(name, **arguments):
    return f"Next step.<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def coding(line):
    return f"Thought: next step.\n<code>\n{line}\n</code>"


FILES = [f"file-{number}" for number in range(7)]
LOOKS = [calling("look", path=path) for path in FILES]
CODE = [*(coding(f"print(look({path!r}))") for path in FILES), coding("final_answer('All is well.')")]
REPLIES = {
    "LangGraph": [*LOOKS, "All is well."],
    "PydanticAI": [*LOOKS, "All is well."],
    "smolagents": CODE,
    "smolagents, with its defaults": CODE,
    "OpenHands SDK": [
        *(calling("think", thought=path) for path in FILES),
        calling("finish", message="Done."),
    ],
    "inspect-ai": [*LOOKS, calling("submit", answer="All is well.")],
}


@pytest.fixture(scope="session", autouse=True)
def loopback_alone():
    """The frameworks call outside hosts when they can, so they start only where nothing else is in reach."""
    if other_interfaces() or not PYTHON.exists():
        pytest.exit("Run `make test-frameworks`: it installs the frameworks, and allows loopback alone.", 1)
    bring_up_loopback()


@pytest.fixture(scope="module")
def sim():
    """It splits words otherwise than its tokenizer, as models do. Else a rewritten reply might give the same tokens."""
    with running(Options(noncanonical=0.3)) as simulator:
        yield simulator


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", REPLIES)
def test_a_recipe_trains_every_turn_at_the_cost_in_the_table(gateway, sim, session_id, tmp_path, name):
    sim.reset()
    for reply in REPLIES[name]:
        sim.script(text=reply)
    (recipe := tmp_path / "recipe.py").write_text(RECIPES[name])
    pane_run = [sys.executable, "-m", "gateway", "run", "--url", gateway.url, "--session", session_id, "--"]
    ended = subprocess.run(
        [*pane_run, PYTHON, "-I", ROOT / "tests/frameworks/user.py", recipe, name],
        env=NO_TELEMETRY
        | dict.fromkeys(("HOME", "TMPDIR", "INSPECT_LOG_DIR"), str(tmp_path))
        | {"PATH": os.environ["PATH"], "OPENAI_MODEL": "sim", "PANE_TASK": "Find the fault."},
        capture_output=True,
        text=True,
        cwd=ROOT,
    )
    assert ended.returncode == 0, ended.stderr[-3000:]
    traces, samples = gateway.traces(session_id), gateway.samples(session_id)
    assert [trace["trainable"] for trace in traces] == [True] * 8
    assert ("Line 39 of file-6" in json.dumps(traces[-1]["messages"])) == (name != "OpenHands SDK")
    assert sum(sum(each["loss_mask"]) for each in samples) == sum(len(each["logprobs"]) for each in traces)
    cost = re.search(r"context cost: ([\d.]+)", ended.stderr)[1]
    row = re.search(rf"^\| {name} \| \S+ \| (.*) \|$", (ROOT / "docs/harnesses.md").read_text(), re.MULTILINE)
    assert row[1] == f"{len(samples)} | {cost}"
