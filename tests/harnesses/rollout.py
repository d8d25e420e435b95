"""A real harness, started by its recipe in the manual, with a scripted model behind the gateway."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.cluster import logprobs_under
from tests.support.gateway import eventually

ROOT = Path(__file__).parents[2]
INSTALL = ROOT / ".cache" / "harnesses"
TIMEOUT_S = 50
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}
CODEX_NO_TELEMETRY = "check_for_update_on_startup = false\n[analytics]\nenabled = false\n"


def recipe(heading):
    section = (ROOT / "docs" / "harnesses.md").read_text().split(f"\n### {heading}\n")[1]
    return re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]


def call(name, **arguments):
    """Spaced as no template or harness would, so that only exact tokens keep the prefix."""
    written = json.dumps(arguments, separators=(" ,", ":"))
    return f'<tool_call>\n{{"name": "{name}", "arguments": {written}}}\n</tool_call>'


SHELLS = {
    "Claude Code": lambda command: call("Bash", command=command, timeout=5000.0),
    "Codex": lambda command: call("exec_command", cmd=command, login=False),
    "opencode": lambda command: call("bash", command=command, timeout=5000.0),
    "mini-swe-agent": lambda command: call("bash", command=command),
}


class Rollout:
    def __init__(self, cluster, folder):
        self.cluster, self.gateway, self.folder = cluster, cluster.gateway, folder
        # Unscripted, and with tool_turns above 0, the model would call a random tool of a real harness.
        self.sim = cluster.add("worker", tool_turns=0, noncanonical=0.1)
        self.output_path = folder / "output.txt"

    def run(self, heading, task):
        """Runs a recipe to its end. The weights change after the turn that was scripted with hold="swap"."""
        known = self._session_ids()
        served = self.sim.options
        inputs = {"TASK": task, "MODEL": served.model, "CONTEXT": str(served.max_model_len)}
        process = self._start(recipe(heading), inputs)
        try:
            eventually(lambda: self.sim.state()["held"].get("swap") or process.poll() is not None, TIMEOUT_S)
            assert process.poll() is None, "the harness ended before the swap"
            self._swap()
            assert process.wait(TIMEOUT_S) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(self.output_path.read_text())
        [session_id] = self._session_ids() - known
        self.tree = self.gateway.get(f"/sessions/{session_id}/tree")
        self.traces = self.gateway.traces(session_id)
        self.samples = self.gateway.samples(session_id)
        assert not self.sim.state()["scripts"], "the harness left scripted turns out"

    def start(self, heading, task, flags, **env):
        """Starts a recipe with more flags for `pane run`. The caller ends the process's group."""
        served = self.sim.options
        inputs = {"TASK": task, "MODEL": served.model, "CONTEXT": str(served.max_model_len)}
        return self._start(recipe(heading).replace("pane run --", f"pane run {flags} --"), inputs | env)

    def _session_ids(self):
        return {session["session_id"] for session in self.gateway.get("/sessions")}

    def _start(self, script, env):
        home, work, programs, scratch = (self.folder / name for name in ("home", "work", "bin", "tmp"))
        for folder in (home / ".codex", work, programs, scratch):
            folder.mkdir(parents=True)
        (home / ".codex" / "config.toml").write_text(CODEX_NO_TELEMETRY)
        for program in (
            *(INSTALL / "node/node_modules/.bin" / name for name in ("claude", "codex", "opencode")),
            INSTALL / "python/bin/mini",
            Path(sys.executable).with_name("pane"),
            Path(shutil.which("node")),
        ):
            (programs / program.name).symlink_to(program.resolve(strict=True))
        bare = {"PATH": f"{programs}:/usr/bin:/bin", "HOME": home, "TMPDIR": scratch, "LANG": "C.UTF-8"}
        with self.output_path.open("wb") as output:
            return subprocess.Popen(
                ["sh", "-ec", script],
                env=bare | NO_TELEMETRY | {"PANE_URL": self.gateway.url} | env,
                cwd=work,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def _swap(self):
        """The running turn ends under the old weights, and the harness's next request waits for the new."""
        paused = self.cluster.pool.submit(self.cluster.pause)
        eventually(lambda: self.cluster.worker("worker")["paused"])
        self.sim.release("swap")
        paused.result(TIMEOUT_S)
        eventually(lambda: self.gateway.get("/health")["held_requests"], TIMEOUT_S)
        self.cluster.load_and_resume(1)

    def paths(self):
        return [(path["label"], len(path["trace_ids"])) for path in self.tree["paths"]]

    def break_kinds(self):
        return [trace["prefix_break"] and trace["prefix_break"]["kind"] for trace in self.traces]

    def text_of(self, sample):
        return self.sim.tokenizer.decode(sample["token_ids"])

    def assert_samples_hold_what_was_sampled(self):
        """Each of the worker's replies is trained once, after its own prompt, under the weights that made it."""
        by_id = {trace["trace_id"]: trace for trace in self.traces}
        trained = []
        for sample in self.samples:
            unmasked = []
            for trace_id in sample["trace_ids"]:
                start = len(by_id[trace_id]["prompt_token_ids"])
                end = start + len(by_id[trace_id]["completion_token_ids"])
                prompt, reply = sample["token_ids"][:start], sample["token_ids"][start:end]
                versions = sample["weight_versions"][start:end]
                assert sample["logprobs"][start:end] == logprobs_under(versions, prompt, reply)
                trained.append((prompt, reply))
                unmasked += range(start, end)
            assert [at for at, mask in enumerate(sample["loss_mask"]) if mask] == unmasked
        sampled = [
            (choice["prompt_token_ids"], choice["token_ids"])
            for request in self.sim.requests()
            if request["max_tokens"] != 1  # Pane's own probes
            for choice in request["choices"]
        ]
        assert sorted(trained) == sorted(sampled)
