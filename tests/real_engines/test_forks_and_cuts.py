"""Forks and continued turns. A turn under a grammar cannot go on, so this server's model needs none to call a tool."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import httpx
import pytest

from tests.real_engines import vllm
from tests.real_engines.tap import TOKEN_ROUTE, Exchange, reply_objects
from tests.real_engines.vllm import MODEL, TINY
from tests.support.agent import FUNCTION, WAYS, Agent, Said
from tests.support.gateway import Gateway, eventually

WHOLE = Said("I will read it now.", [("look", {"path": "the search page"})])
GREEDY = {"temperature": 0, "max_tokens": 60}
REASONING = "Check that file first"


class Call(NamedTuple):
    port: int
    prompt: list
    sampled: list
    logprobs: list


@dataclass
class Wire:
    """What the two workers have sampled for harnesses, and after how many tokens their next streams break."""

    calls: list = field(default_factory=list)
    cuts: list = field(default_factory=list)
    leaks_mark: bool = False
    may_break: threading.Event = field(default_factory=threading.Event)


def unfinished(events, leaks_mark):
    """A busy vLLM may join <think> and the next token into one event, and then shows both as reasoning."""
    for event in events:
        for choice in event["choices"]:
            choice["finish_reason"] = None
            if leaks_mark and (reasoning := choice["delta"].get("reasoning")):
                choice["delta"]["reasoning"] = "<think>" + reasoning.removeprefix("<think>")
                leaks_mark = False
    return b"".join(b"data: %s\n\n" % json.dumps(event).encode() for event in events if event["choices"])


@contextmanager
def worker(engine, wire):
    class Forward(BaseHTTPRequestHandler):
        def forward(self):
            body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
            params = body.get("sampling_params", body)
            is_turn = self.path.endswith(("/chat/completions", TOKEN_ROUTE)) and params.get("max_tokens") != 1
            # A busy server joins tokens into one event, so only a limit ends a stream at a chosen token.
            if is_cut := bool(is_turn and wire.cuts):
                params.pop("max_completion_tokens", None)
                params["max_tokens"] = wire.cuts.pop(0)
            reply = engine.request(self.command, self.path, json=body or None)
            content = reply.content
            if is_turn and reply.is_success:
                [tokens] = Exchange(self.path, None, body, bytearray(content)).tokens()
                wire.calls.append(Call(self.server.server_port, *astuple(tokens)))
                content = unfinished(reply_objects(content), wire.leaks_mark) if is_cut else content
            self.send_response_only(reply.status_code)
            self.send_header("content-type", reply.headers.get("content-type", "text/plain"))
            self.send_header("content-length", str(len(content) + is_cut))
            self.send_header("connection", "close")
            self.end_headers()
            self.wfile.write(content)
            if is_cut:
                wire.may_break.wait(30)

        do_GET = do_POST = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Forward) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    model = replace(TINY, weights=folder / "model", flags=("--reasoning-parser", "deepseek_r1"))
    write = [vllm.ENGINE / "bin/python", "-m", "tests.real_engines.chain_model", TINY.weights, model.weights]
    subprocess.run(write, env=model.environment(), check=True)
    with (
        vllm.running(folder / "vllm.log", model) as url,
        httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
    ):
        yield http


@pytest.fixture(scope="module")
def wire():
    return Wire()


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, engine, wire):
    flags = ("--cut-turns=continue", f"--model={MODEL}")
    with (
        worker(engine, wire) as first,
        worker(engine, wire) as second,
        Gateway(tmp_path_factory.mktemp("gateway"), [first, second], *flags) as gateway,
    ):
        yield gateway


def greedy(gateway, session_id, way=WAYS[0]):
    gateway.post("/sessions", session_id=session_id, sampling_params=GREEDY)
    return Agent(gateway, session_id, way)


def test_eight_forks_share_three_turns_and_then_differ(gateway, wire, session_id):
    results = ("one", "two", "three")
    said = Agent(gateway, session_id, **GREEDY).run(*results, "four")
    source = gateway.traces(session_id)
    prefix, endings = source[3]["prompt_token_ids"], set()
    for number in range(8):
        fork = f"{session_id}-{number}"
        gateway.post("/sessions", session_id=fork, replay={"session_id": session_id, "turns": 3})
        wire.calls.clear()
        agent = Agent(gateway, fork, **GREEDY)
        assert agent.run(*results) == said[:3] == [WHOLE] * 3
        messages = [{"role": "system", "content": agent.system}, *agent.history]
        keys = {"tools": [{"type": "function", "function": FUNCTION}], "temperature": 2, "seed": number}
        gateway.chat(fork, messages, max_tokens=40, **keys).raise_for_status()
        [call], [sample] = wire.calls, gateway.samples(fork)
        assert call.prompt == prefix
        assert sample["token_ids"] == prefix + call.sampled
        assert sample["loss_mask"] == [0] * len(prefix) + [1] * len(call.sampled)
        endings.add(tuple(call.sampled))
    assert len(endings) > 4


def cut_turn(gateway, wire, agent, at):
    """The worker is being drained when its stream breaks, or the turn would go on there."""

    def workers():
        return {httpx.URL(each["url"]).port: each for each in gateway.get("/admin/workers")}

    wire.calls, wire.cuts, wire.may_break = [], [at], threading.Event()
    with ThreadPoolExecutor() as pool:
        said = pool.submit(agent.turn)
        port = eventually(lambda: wire.calls)[0].port
        path = f"/admin/workers/{workers()[port]['worker_id']}"
        drain = pool.submit(gateway.post, f"{path}/drain", warm=False, timeout_s=30)
        eventually(lambda: workers()[port]["drained"])
        wire.may_break.set()
    drain.result()
    gateway.post(f"{path}/restore")
    return said.result()


def essence(message):
    """Without what differs from run to run: the ids of calls, and a mark that leaked."""
    calls = [call["function"] for call in message["tool_calls"]]
    return message | {"tool_calls": calls, "reasoning": message["reasoning"].removeprefix("<think>")}


@pytest.fixture(scope="module")
def uncut(gateway):
    """In each way, since a dialect has its own prompt, and a stream its own parser."""
    traces = {}
    for way in WAYS:
        assert greedy(gateway, f"uncut-{way}", way).turn() == WHOLE
        [traces[way]] = gateway.traces(f"uncut-{way}")
    return traces


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("words", ["Check that", "I will", '"look', "the search"])
def test_a_cut_turn_ends_on_the_other_worker_as_if_uncut(
    gateway, engine, wire, uncut, session_id, way, words
):
    whole = uncut[way]
    prompt, ids = whole["prompt_token_ids"], whole["completion_token_ids"]

    def text(end):
        return engine.post("/detokenize", json={"tokens": ids[:end]}).json()["prompt"]

    at = next(end for end in range(1, len(ids)) if words in text(end))
    agent = greedy(gateway, session_id, way)
    assert cut_turn(gateway, wire, agent, at) == WHOLE
    before, after = wire.calls
    assert before.port != after.port
    assert (before.sampled, after.prompt, after.sampled) == (ids[:at], prompt + ids[:at], ids[at:])
    [trace] = gateway.traces(session_id)
    assert (trace["prompt_token_ids"], trace["completion_token_ids"], trace["problems"]) == (prompt, ids, [])
    assert trace["logprobs"] == before.logprobs + after.logprobs
    assert essence(trace["response_message"])["reasoning"] == REASONING
    assert essence(trace["response_message"]) == essence(whole["response_message"])

    assert agent.turn() == WHOLE
    [sample] = gateway.samples(session_id)
    assert sample["token_ids"] == wire.calls[-1].prompt + ids
    assert sample["token_ids"][: len(prompt + ids)] == prompt + ids


@pytest.mark.parametrize("way", [way for way in WAYS if way.stream], ids=str)
def test_a_cut_stream_goes_on_though_its_reasoning_showed_the_opening_mark(
    gateway, wire, uncut, session_id, way, monkeypatch
):
    monkeypatch.setattr(wire, "leaks_mark", True)
    agent = greedy(gateway, session_id, way)
    assert cut_turn(gateway, wire, agent, 3) == WHOLE
    [trace] = gateway.traces(session_id)
    assert (trace["completion_token_ids"], trace["problems"]) == (uncut[way]["completion_token_ids"], [])
    assert trace["response_message"]["reasoning"] == "<think>" + REASONING
    assert agent.turn() == WHOLE
    assert len(gateway.samples(session_id)) == 1
