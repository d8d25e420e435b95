import base64
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from random import Random

import httpx
import pytest

from gateway.simulator import Options, running, special_tokens_in

CHAT = "/v1/chat/completions"
USER = {"role": "user", "content": "Look at the site and tell me what the first page says about the task."}
SCHEMA = {"type": "object", "properties": {"url": {"type": "string"}, "headless": {"type": "boolean"}}}
TOOLS = [{"type": "function", "function": {"name": "browse", "parameters": SCHEMA}}]
ASK = {"messages": [USER], "return_token_ids": True, "logprobs": True}
STREAM = ASK | {"stream": True}


@pytest.fixture(scope="module")
def shared():
    with running() as sim, httpx.Client(base_url=sim.url) as client:
        yield sim, client


@pytest.fixture
def sim(shared):
    shared[0].reset()
    return shared[0]


@pytest.fixture
def client(shared, sim):
    return shared[1]


@pytest.fixture
def background(sim, client):
    with ThreadPoolExecutor() as pool:
        yield lambda path, **body: pool.submit(client.post, path, json=body)


def chat(client, **keys):
    return client.post(CHAT, json=ASK | keys).raise_for_status().json()


def streamed(client, **keys):
    lines = client.post(CHAT, json=STREAM | keys).raise_for_status().text.splitlines()
    return [
        choice for line in lines if line.startswith("data: {") for choice in json.loads(line[6:])["choices"]
    ]


def logprobs(choice):
    return [entry["logprob"] for entry in choice["logprobs"]["content"]]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def reload_weights(client, path):
    rpc = {"method": "reload_weights", "kwargs": {"weights_path": path}}
    client.post("/collective_rpc", json=rpc).raise_for_status()


def test_tokenizer_is_lossless_however_it_is_sampled(sim):
    random, tokenizer = Random(0), sim.tokenizer
    pieces = [
        " the",
        "answer",
        "<|im_end|>",
        "<|im_",
        "\n",
        "\t ",
        "\0",
        "\x85",
        "洗",
        "👋",
        "123456",
        '{"',
        "_",
    ]
    for _ in range(200):
        text = "".join(random.choices(pieces, k=30))
        canonical, split = tokenizer.encode(text), tokenizer.sample(text, 0.5, random)
        assert tokenizer.decode(canonical) == tokenizer.decode(split) == text
        assert split.count(tokenizer.special_ids["<|im_end|>"]) == text.count("<|im_end|>")
    assert len(tokenizer.encode(" the answer")) == 2 < len(tokenizer.sample(" the answer", 1, random))


def test_policy_calls_tools_then_answers_and_rerendering_breaks_the_prefix(client):
    messages, seen, reasons = [USER], [], []
    for _ in range(3):
        reply = chat(client, messages=messages, tools=TOOLS)
        assert not seen or reply["prompt_token_ids"][: len(seen)] != seen
        [choice] = reply["choices"]
        seen = reply["prompt_token_ids"] + choice["token_ids"]
        reasons.append(choice["finish_reason"])
        for call in choice["message"].get("tool_calls", ()):
            assert isinstance(json.loads(call["function"]["arguments"])["headless"], bool)
            messages += [choice["message"], {"role": "tool", "tool_call_id": call["id"], "content": "ok"}]
    assert reasons == ["tool_calls", "tool_calls", "stop"]


def test_seed_and_index_decide_the_reply(client):
    def texts(seed):
        return [choice["message"]["content"] for choice in chat(client, seed=seed, n=2)["choices"]]

    assert texts(1) == texts(1)
    assert len({*texts(1), *texts(2)}) == 4


def test_rescoring_reproduces_logprobs_under_the_same_weights_only(client):
    reply = chat(client)
    [choice], prompt = reply["choices"], reply["prompt_token_ids"]

    def rescored():
        body = {"prompt": prompt + choice["token_ids"], "max_tokens": 1, "prompt_logprobs": 0}
        scores = client.post("/v1/completions", json=body).json()["choices"][0]["prompt_logprobs"]
        return [score["logprob"] for entry in scores[len(prompt) :] for score in entry.values()]

    assert rescored() == logprobs(choice)
    reload_weights(client, "next")
    gaps = [abs(new - old) for new, old in zip(rescored(), logprobs(choice), strict=True)]
    assert sum(gaps) / len(gaps) > 0.5


def test_echo_scores_the_prompt(client):
    body = {"prompt": "the page", "echo": True, "logprobs": 0, "sim": {"text": " is"}}
    [choice] = client.post("/v1/completions", json=body).json()["choices"]
    assert choice["text"] == "the page is"
    assert choice["logprobs"]["tokens"] == ["the", " page", " is", "<|im_end|>"]
    assert choice["logprobs"]["token_logprobs"][0] is None


@pytest.mark.parametrize("special_tokens", [Options.special_tokens, ()], ids=["whole tags", "split tags"])
def test_streamed_and_whole_parsing_agree(special_tokens):
    calls = [{"name": "a", "arguments": {"x": "}<b"}}, {"name": "b", "arguments": {}}]
    text = "<think>1 < 2</think>So <t" + "\n".join(
        f"<tool_call>\n{json.dumps(c)}\n</tool_call>" for c in calls
    )
    keys = {"tools": TOOLS, "sim": {"text": text, "fault": "repeat_call_ids"}}
    with running(Options(special_tokens=special_tokens)) as sim, httpx.Client(base_url=sim.url) as client:
        message = chat(client, **keys)["choices"][0]["message"]
        deltas = [choice["delta"] for choice in streamed(client, **keys)]
    for key, expected in (("reasoning", "1 < 2"), ("content", "So <t")):
        assert message[key] == "".join(delta.get(key) or "" for delta in deltas) == expected
    pieces = [piece for delta in deltas for piece in delta.get("tool_calls", ())]
    assert [piece["id"] for piece in pieces if "id" in piece] == ["call_0", "call_1"]
    for at, call in enumerate(calls):
        arguments = "".join(p["function"].get("arguments", "") for p in pieces if p["index"] == at)
        assert (
            arguments == message["tool_calls"][at]["function"]["arguments"] == json.dumps(call["arguments"])
        )


def test_ids_run_past_a_stop_string(sim, client):
    keys = {"stop": ["page an"], "sim": {"text": "the page answer is"}}
    [choice] = chat(client, **keys)["choices"]
    assert (choice["message"]["content"], choice["stop_reason"]) == ("the ", "page an")
    assert sim.tokenizer.decode(choice["token_ids"]) == "the page answer"
    assert "".join(choice["delta"].get("content", "") for choice in streamed(client, **keys)) == "the "


def test_hiding_reasoning_removes_ids_and_logprobs(client):
    [choice] = chat(client, include_reasoning=False, sim={"text": "<think>a</think>b"})["choices"]
    assert (choice["token_ids"], choice["logprobs"], choice["message"]["reasoning"]) == (None, None, None)


def test_lenient_body_and_its_entry_in_the_tap(sim, client):
    body = b'\xef\xbb\xbf{"logprobs":false,"x":NaN,' + json.dumps(ASK).encode()[1:]
    response = client.post(CHAT, content=body, headers={"X-Request-Id": "r1", "X-data-parallel-rank": "3"})
    reply, [tapped] = response.json(), sim.requests()
    assert (reply["id"], response.headers["x-request-id"]) == ("chatcmpl-r1", "r1")
    assert base64.b64decode(tapped["body_base64"]) == body
    assert (tapped["prompt_token_ids"], tapped["data_parallel_rank"]) == (reply["prompt_token_ids"], 3)
    assert tapped["choices"][0]["logprobs"] == logprobs(reply["choices"][0])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, "surrogates"),
        ({"messages": [{"content": "x"}]}, "role"),
        ({"max_tokens": 0}, "at least 1"),
        ({"sim": {"fault": "nope"}}, "nope"),
        ({"kv_transfer_params": {"prompt_token_ids": [10**6]}}, "out of vocabulary"),
        ({"kv_transfer_params": {"prompt_token_ids": [1] * 101}}, "Input length (101) exceeds"),
        ({"messages": [USER] * 9}, "maximum context length is 100 tokens. However, your prompt contains"),
        ({"max_tokens": 101}, "max_tokens=101 cannot be greater than max_model_len=100"),
    ],
)
def test_refusals_name_their_cause(sim, client, keys, cause):
    sim.configure(max_model_len=100)
    response = client.post(CHAT, content=json.dumps(ASK | keys))
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_given_ids_replace_the_template_unless_ignored(sim, client):
    keys = {"kv_transfer_params": {"prompt_token_ids": [5, 6, 7]}}
    assert chat(client, **keys)["prompt_token_ids"] == [5, 6, 7]
    sim.configure(accept_prompt_token_ids=False)
    assert chat(client, **keys)["prompt_token_ids"] == client.post("/tokenize", json=ASK).json()["tokens"]


def test_tokenize_does_not_pass_on_reasoning_effort(client):
    rendered = chat(client, reasoning_effort="none")["prompt_token_ids"]
    assert client.post("/tokenize", json=ASK | {"reasoning_effort": "none"}).json()["tokens"] != rendered
    mapped = ASK | {"chat_template_kwargs": {"enable_thinking": False}}
    assert client.post("/tokenize", json=mapped).json()["tokens"] == rendered


def test_another_template_with_its_own_tokens():
    template = (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}"
        "{% endif %}[INST]{% generation %}{{ m.content | tojson }}{% endgeneration %}"
        "{% break %}{% endfor %}<|go|>"
    )
    specials = special_tokens_in(template)
    assert specials == ("[INST]", "<|go|>")
    options = Options(
        chat_template=template,
        special_tokens=specials,
        bos_token="<s>",
        eos_token="</s>",
        stop_tokens=("<|obs|>",),
    )
    parts = [{"type": "text", "text": "é<"}, {"type": "text", "text": "b"}]
    with running(options) as sim, httpx.Client(base_url=sim.url) as client:
        reply = chat(client, messages=[{"role": "user", "content": parts}, USER], sim={"text": "a<|obs|>b"})
        prompt = client.post("/detokenize", json={"tokens": reply["prompt_token_ids"]}).json()["prompt"]
        refusal = client.post(CHAT, json={"messages": [{"role": "system", "content": "x"}]})
    assert prompt == '<s>[INST]"é<\\nb"<|go|>'
    assert sim.tokenizer.decode(reply["choices"][0]["token_ids"]) == "a<|obs|>"
    assert refusal.json()["error"]["message"] == "no system"


def test_queued_scripts_match_count_and_skip_probes(sim, client):
    sim.script(text="other", match="absent")
    sim.script(text="twice", match="first page", times=2)
    chat(client, max_tokens=1)
    texts = [chat(client)["choices"][0]["message"]["content"] for _ in range(3)]
    assert texts[:2] == ["twice", "twice"]
    assert texts[2] not in ("twice", "other")


@pytest.mark.parametrize(
    ("fault", "spoiled"), [("floored_logprob", -9999.0), ("null_logprob", None), ("positive_logprob", 0.5)]
)
def test_spoiled_logprobs(client, fault, spoiled):
    assert logprobs(chat(client, sim={"fault": fault})["choices"][0])[1] == spoiled
    assert logprobs(streamed(client, sim={"fault": fault})[2]) == [spoiled]


def test_faults_that_leave_things_out(client):
    reply = chat(client, sim={"fault": "drop_ids", "after": 5})
    assert len(reply["choices"][0]["token_ids"]) == 5 < reply["usage"]["completion_tokens"]
    assert chat(client, sim={"fault": "no_logprobs"})["choices"][0]["logprobs"] is None
    assert chat(client, sim={"fault": "no_ids"})["choices"][0]["token_ids"] is None
    assert {choice["index"] for choice in streamed(client, n=3, sim={"fault": "missing_choice"})} == {0, 2}
    text = client.post(CHAT, json=STREAM | {"sim": {"fault": "early_end", "after": 3}}).text
    assert text.count("data: ") == text.count('"finish_reason":null') == 3


@pytest.mark.parametrize(
    ("fault", "arrived"),
    [
        ("reset_before_headers", []),
        ("reset_after_headers", [200]),
        ("reset_after_events", [200, "data", "data"]),
    ],
)
def test_resets(sim, client, fault, arrived):
    seen = []
    with (
        pytest.raises(httpx.ReadError),
        client.stream("POST", CHAT, json=STREAM | {"sim": {"fault": fault}}) as r,
    ):
        seen.append(r.status_code)
        for line in filter(None, r.iter_lines()):
            seen.append(line[:4])
    assert seen == arrived
    with pytest.raises(httpx.ReadError):
        chat(client, sim={"fault": fault})
    assert (sim.state()["running"], sim.state()["cancelled"]) == (0, 0)


def test_error_and_unhealthy(sim, client):
    assert client.post(CHAT, json=STREAM | {"sim": {"fault": "error", "status": 429}}).status_code == 429
    assert client.post(CHAT, json=ASK | {"sim": {"fault": "unhealthy"}}).status_code == 500
    assert client.get("/health").status_code == 503
    sim.configure(healthy=True)
    assert client.get("/health").status_code == 200


def test_a_client_that_leaves_cancels_generation(sim, client):
    with client.stream("POST", CHAT, json=STREAM | {"sim": {"hold": "h", "hold_at": 3}}):
        sim.wait(hold="h")
        assert sim.requests()[0]["running"]
    sim.wait(running=0)
    [tapped] = sim.requests()
    assert (tapped["cancelled"], tapped["running"], len(tapped["choices"][0]["token_ids"])) == (
        True,
        False,
        3,
    )
    assert sim.state()["kv_usage"] == 0


def test_pause_aborts_by_default_and_queues_new_calls(sim, client, background):
    cut = background(CHAT, **ASK, sim={"hold": "h", "hold_at": 3})
    sim.wait(hold="h")
    assert client.post("/reset_prefix_cache").json() == {"success": False}
    client.post("/pause")
    [choice] = cut.result().json()["choices"]
    assert (choice["finish_reason"], len(choice["token_ids"])) == ("abort", 3)
    queued = background(CHAT, **ASK)
    sim.wait(waiting=1)
    assert client.get("/is_paused").json() == {"is_paused": True}
    client.post("/resume")
    assert queued.result().json()["choices"][0]["finish_reason"] == "stop"


def test_pause_can_wait_for_running_calls(sim, client, background):
    call = background(CHAT, **ASK, sim={"hold": "h"})
    sim.wait(hold="h")
    pause = background("/pause?mode=wait")
    while not sim.state()["paused"]:
        assert not pause.done()
    sim.release("h")
    assert pause.result().is_success
    assert call.result().json()["choices"][0]["finish_reason"] == "stop"


def test_a_kept_call_continues_under_the_new_version(sim, client, background):
    sim.configure(return_weight_versions=True)
    call = background(CHAT, **ASK, return_weight_versions=True, max_tokens=5, sim={"hold": "h", "hold_at": 3})
    sim.wait(hold="h")
    client.post("/pause?mode=keep")
    sim.release("h")
    client.post("/update_weight_version", json={"new_version": "7"})
    client.post("/resume")
    assert call.result().json()["choices"][0]["weight_versions"] == [
        {"version": "default", "start": 0, "end": 3},
        {"version": "7", "start": 3, "end": 5},
    ]


def test_stream_interval_groups_all_tokens_but_the_first(client):
    _, *events = streamed(client, stream_interval=4, max_tokens=11, ignore_eos=True)
    assert [(len(event["token_ids"]), len(logprobs(event))) for event in events] == [
        (1, 1),
        (4, 4),
        (4, 4),
        (2, 2),
    ]


def test_one_stale_prompt_spoils_the_whole_call(sim, client):
    def first_logprob(*prompts):
        reply = client.post("/v1/completions", json={"prompt": prompts, "logprobs": 0}).json()
        return reply["choices"][0]["logprobs"]["token_logprobs"][0]

    prompt = USER["content"] * 3
    first_logprob(prompt)
    reload_weights(client, "next")
    sound = first_logprob(prompt)
    sim.configure(stale_cache_spoils=True)
    assert first_logprob(prompt, "Hi") == sound - 1


def test_cache_hits_salts_and_stale_hits(sim, client):
    assert [cached(chat(client)) > 0 for _ in range(2)] == [False, True]
    reload_weights(client, "next")
    assert (cached(chat(client, cache_salt="s")), sim.state()["stale_hits"]) == (0, 0)
    assert cached(chat(client)) > 0
    assert sim.state()["stale_hits"] == 1
    assert client.post("/reset_prefix_cache").json() == {"success": True}
    assert cached(chat(client)) == 0


def test_a_full_cache_evicts_the_least_recently_used():
    with running(Options(block_size=4, kv_blocks=4)) as sim, httpx.Client(base_url=sim.url) as client:
        replies = [
            client.post("/v1/completions", json={"prompt": [token] * 9, "max_tokens": 1}).json()
            for token in (1, 2, 1, 3, 1, 2)
        ]
    assert list(map(cached, replies)) == [0, 0, 8, 0, 8, 0]


def test_switches(sim, client):
    sim.configure(api_key="k", dev_mode=False, metrics=False, tap=False)
    assert client.post(CHAT, json=ASK).status_code == 401
    assert client.post(CHAT, json=ASK, headers={"Authorization": "Bearer k"}).is_success
    assert (client.post("/pause").status_code, client.get("/metrics").status_code) == (404, 404)
    assert sim.requests() == []


def test_kill_drops_connections_and_frees_the_port():
    with running() as sim, httpx.Client(base_url=sim.url) as client:
        with client.stream("POST", CHAT, json=STREAM | {"sim": {"hold": "h", "hold_at": 1}}) as response:
            sim.kill()
            with pytest.raises(httpx.ReadError):
                response.read()
        with pytest.raises(httpx.ConnectError):
            client.get("/health")
        with running(Options(port=sim.port)):
            assert client.get("/health").is_success


def test_command_line():
    command = [sys.executable, "-m", "gateway.simulator", "--model", "m", "--no-tap", "--max-model-len", "99"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            [card] = httpx.get(process.stdout.readline().strip() + "/v1/models").json()["data"]
        finally:
            process.send_signal(signal.SIGTERM)
    assert (card["id"], card["max_model_len"], process.returncode) == ("m", 99, 0)
