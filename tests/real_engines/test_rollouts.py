"""The openai SDK runs against real engines through the gateway; a tap shows what they really sent."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.client import Client
from tests.real_engines.browse_tool import TOOLS
from tests.real_engines.harness import call_tools, chat
from tests.real_engines.tap import Tokens
from tests.real_engines.vllm import MODEL, TESTED, by_transformers
from tests.support.signal_rollouts import SAMPLING, TOLERANCE, TOP, check_masks

QUESTION = [{"role": "user", "content": "Name a colour."}]
PROMPTS = ["The capital of France is", "One, two,"]
TOOL_TURNS = 2

pytestmark = pytest.mark.both_engines
streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


def complete(gateway, session_id, stream, **request):
    """One call's texts, in the order of the choices."""
    reply = gateway.openai(session_id).completions.create(
        model=MODEL, user=session_id, stream=stream, **request
    )
    texts = {}
    for part in reply if stream else [reply]:
        for choice in part.choices:
            texts[choice.index] = texts.get(choice.index, "") + choice.text
    return [texts[index] for index in sorted(texts)]


def roll_out(gateway, session_id, stream, engine):
    """Runs some tool turns and a closing answer. Returns the whole conversation."""
    messages = call_tools(gateway, session_id, stream, TOOL_TURNS, engine)
    [choice] = chat(gateway, session_id, stream, messages=messages, tools=TOOLS, max_tokens=6)
    return [*messages, {"role": "assistant", "content": choice.message.content}]


def assert_stored_as_sent(gateway, tap, session_id, count):
    sent = [tokens for exchange in tap.exchanges_of(session_id) for tokens in exchange.tokens()]
    assert len(sent) == count
    assert all(t.prompt_token_ids and len(t.completion_token_ids) == len(t.logprobs) > 0 for t in sent)
    traces = gateway.traces(session_id)
    assert [Tokens(t["prompt_token_ids"], t["completion_token_ids"], t["logprobs"]) for t in traces] == sent
    assert all(trace["trainable"] for trace in traces), [trace["problems"] for trace in traces]
    return traces


@pytest.fixture(scope="module")
def rollouts(gateway, real_engine):
    """Conversations by session id. They run at once, so they are batched and their replies interleave."""
    with ThreadPoolExecutor(4) as pool:
        running = {
            f"{mode}-{number}": pool.submit(
                roll_out, gateway, f"{mode}-{number}", mode == "streamed", real_engine.name
            )
            for mode in ("plain", "streamed")
            for number in (1, 2)
        }
        return {session_id: future.result() for session_id, future in running.items()}


@pytest.mark.parametrize("name", ["plain-1", "plain-2", "streamed-1", "streamed-2"])
class TestToolRollout:
    @pytest.mark.core
    def test_ids_and_logprobs_are_those_the_engine_sent(self, gateway, tap, rollouts, name):
        assert_stored_as_sent(gateway, tap, name, count=TOOL_TURNS + 1)

    def test_messages_are_those_the_sdk_saw(self, gateway, rollouts, name):
        traces, conversation = gateway.traces(name), rollouts[name]
        assert [trace["parent_id"] for trace in traces] == [None, *(t["trace_id"] for t in traces[:-1])]
        for trace, position in zip(traces, range(1, len(conversation), 2), strict=True):
            assert trace["messages"] == conversation[:position]
            stored, seen = trace["response_message"], conversation[position]
            assert (stored.get("content") or "") == (seen["content"] or "")
            # SGLang numbers its calls, which the harness does not send back.
            calls = [
                {key: call[key] for key in call.keys() - {"index"}} for call in stored.get("tool_calls") or []
            ]
            assert calls == seen.get("tool_calls", [])

    def test_samples_unmask_each_sampled_token_once_in_its_true_context(self, gateway, tap, rollouts, name):
        sent = [
            (turn.prompt_token_ids + turn.completion_token_ids[: position + 1], logprob)
            for exchange in tap.exchanges_of(name)
            for turn in exchange.tokens()
            for position, logprob in enumerate(turn.logprobs)
        ]
        unmasked = [
            (sample["token_ids"][: position + 1], sample["logprobs"][position])
            for sample in gateway.samples(name)
            for position, trained in enumerate(sample["loss_mask"])
            if trained
        ]
        assert sent
        assert sorted(unmasked) == sorted(sent)


@streamed_and_not
def test_each_of_several_choices_is_a_trace(gateway, tap, session_id, stream):
    choices = chat(gateway, session_id, stream, messages=QUESTION, n=3, max_tokens=6, seed=1)
    traces = assert_stored_as_sent(gateway, tap, session_id, count=3)
    assert [t["response_message"]["content"] for t in traces] == [c.message.content for c in choices]


@pytest.mark.only_on("vllm")
def test_several_tokens_an_event_are_recorded_like_one(gateway, tap, session_id):
    gateway.post(
        "/sessions", session_id=session_id, sampling_params={"stream_interval": 4, "ignore_eos": True}
    )
    events = gateway.openai(session_id).chat.completions.create(
        model=MODEL, user=session_id, stream=True, messages=QUESTION, max_tokens=17
    )
    assert len(list(events)) <= 7
    [trace] = assert_stored_as_sent(gateway, tap, session_id, count=1)
    assert len(trace["completion_token_ids"]) == 17


@streamed_and_not
def test_completions_keep_each_prompt_with_its_choices(gateway, tap, session_id, stream):
    texts = complete(gateway, session_id, stream, prompt=PROMPTS, n=2, max_tokens=4, seed=1)
    assert len(texts) == 4
    traces = assert_stored_as_sent(gateway, tap, session_id, count=4)
    first, second, third, fourth = (trace["prompt_token_ids"] for trace in traces)
    assert first == second != third == fourth


@streamed_and_not
def test_echo_returns_the_prompt_and_never_trains_on_it(gateway, tap, session_id, stream):
    # vLLM leaves the prompt's text out of an echo once it is asked for token ids.
    texts = complete(gateway, session_id, stream, prompt=PROMPTS, echo=True, max_tokens=4, temperature=0)
    assert [text[: len(prompt)] for text, prompt in zip(texts, PROMPTS, strict=True)] == PROMPTS
    [exchange] = tap.exchanges_of(session_id)
    if exchange.request.get("return_token_ids"):
        assert_stored_as_sent(gateway, tap, session_id, count=2)
    else:
        traces = gateway.traces(session_id)
        assert [(trace["trainable"], bool(trace["problems"])) for trace in traces] == [(False, True)] * 2


@streamed_and_not
@pytest.mark.only_on("vllm")
def test_hidden_reasoning_is_still_recorded(gateway, tap, session_id, stream):
    hidden = {"include_reasoning": False}
    chat(gateway, session_id, stream, messages=QUESTION, max_tokens=5, seed=1, extra_body=hidden)
    assert_stored_as_sent(gateway, tap, session_id, count=1)


@streamed_and_not
@pytest.mark.only_on("vllm")
def test_hidden_reasoning_with_a_grammar_is_untrainable(gateway, tap, session_id, stream):
    # Here the flag also decides where the grammar starts, so overriding it would change what is sampled.
    hidden = {"include_reasoning": False, "structured_outputs": {"regex": "red|blue"}}
    [choice] = chat(gateway, session_id, stream, messages=QUESTION, max_tokens=8, seed=1, extra_body=hidden)
    assert choice.message.content in ("red", "blue")
    [exchange] = tap.exchanges_of(session_id)
    assert exchange.request["include_reasoning"] is False
    [trace] = gateway.traces(session_id)
    assert not trace["trainable"]
    assert trace["problems"]
    assert gateway.samples(session_id) == []


@pytest.mark.only_on("sglang")
def test_masks_and_top_logprobs_are_those_of_transformers(gateway, session_id):
    record, messages = ["sampling_mask", f"top_logprobs={TOP}"], []
    gateway.post("/sessions", session_id=session_id, record=record, sampling_params=SAMPLING)
    for stream in (False, True):
        [choice] = chat(gateway, session_id, stream, messages=[*messages, *QUESTION], max_tokens=4)
        assert choice.logprobs is None
        messages += [*QUESTION, {"role": "assistant", "content": choice.message.content}]
    with Client(gateway.url) as client:
        [sample] = client.samples(session_id)
    assert len(sample.trace_ids) == 2
    given = {"token_ids": sample.token_ids.tolist(), "loss_mask": sample.loss_mask.tolist()}
    [figures] = by_transformers(TESTED, [given])
    check_masks(sample, figures)
    assert sample.top_token_ids.tolist() == [ids[:TOP] for ids in figures["top_ids"]]
    # SGLang gives these after temperature, and among all tokens.
    for logprobs, logits in zip(sample.top_logprobs, figures["top_logits"], strict=True):
        expected = [(logit - logits[0]) / SAMPLING["temperature"] for logit in logits[:TOP]]
        assert logprobs - logprobs[0] == pytest.approx(expected, abs=TOLERANCE)
