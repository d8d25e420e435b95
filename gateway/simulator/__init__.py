"""A simulated vLLM 0.32 worker, for the demo, tests and benchmarks. It needs no GPU and no download.

    python -m gateway.simulator --port 8001        # --help lists every option

    with running(Options(tool_turns=3)) as sim:    # in a thread, on a free loopback port
        sim.script(text="Hello", fault="abort", after=1)
        httpx.post(sim.url + "/v1/chat/completions", json={"messages": [...]})
        sim.requests()[-1]["choices"][0]["token_ids"]

Options: see the fields of `Options`. For another model's template, pass
`Options(chat_template=text, special_tokens=special_tokens_in(text), eos_token=..., stop_tokens=(...))`.
`scale_out=True` adds vLLM's token route, and other options give the habits of older and newer releases.
`engine="sglang"` simulates what Pane calls of SGLang 0.5.23, with logprobs from before temperature.

Replies
    Given tools, the model calls one until the conversation holds `tool_turns` assistant turns with calls,
    then answers in text. The reply depends on the prompt, `seed` and the choice index alone. `ignore_eos`
    fills `max_tokens`. A logprob depends on the weights' name, the context and the token alone.
    `thinking_token_budget` cuts a thought short. Grammars, penalties and `logit_bias` change nothing.
    A single `allowed_token_ids` is honoured where max_tokens is 1.

    At temperature 0 the reply depends on the prompt alone. Such a turn, or a scripted one, can be continued on
    any simulator with the same options: the prompt's ids and its first sampled ids give exactly the rest.
    The second call needs the same tools and script.

Signals and images
    `expert_layers` gives routed experts, which `signals.routed_experts` computes again. `sampling_masks` keeps
    `top_k` tokens and gives the logprobs among them; SGLang does so when a request asks. With `vision`,
    logprobs and experts depend on each image's bytes: `images.with_pixels` gives the context to score.

Scripts
    A script is the request's top-level key "sim", or is queued with `sim.script(**keys)`.
    A call takes the first queued script that fits; one with max_tokens=1 takes none.

    text           raw model output, or a list with one per choice. The end-of-turn token is added unless a
                   stop token ends it. It passes through the parsers of <think>...</think> and, if the
                   request has tools, of <tool_call>{"name": ..., "arguments": {...}}</tool_call>.
    token_delay_s  seconds per token
    hold           a name: the call stops until `sim.release(name)`, and counts as running. A name stays
                   released until a script is queued with it or the simulator is reset.
    hold_at        stop after this many tokens (0: only the headers are sent). Left out: before the headers.
    finish_reason  reported in place of "stop", such as "repetition"
    fault          one of the names below
    after          tokens or events before the fault (default 2)
    status         for the fault "error" (default 500)
    match          queue only: a substring that the prompt must contain
    times          queue only: how many calls it serves (default 1)

Faults
    drop_ids              only the first `after` tokens carry ids and logprobs; usage counts them all
    no_ids                no token ids, as from an engine that ignores return_token_ids
    no_logprobs           ids without logprobs
    floored_logprob       the second token's logprob is -9999.0
    null_logprob          ... is null
    positive_logprob      ... is 0.5
    missing_choice        choice 1 is left out (choice 0, if it is the only one)
    reset_before_headers  TCP reset
    reset_after_headers   TCP reset before any of the body
    reset_after_events    TCP reset after `after` events (unstreamed: after half the body)
    early_end             the body ends properly after `after` events, with no finish reason and no [DONE]
                          (unstreamed: half the JSON)
    abort                 finish_reason "abort" after `after` tokens
    error                 an error body with `status`
    unhealthy             this call and later ones get 500 and /health 503, until configure(healthy=True)
    repeat_call_ids       tool calls are named call_0, call_1, ... in every turn

Control
    sim.requests()             each model call that reached the engine or a fault: path, headers,
                               body_base64, prompt_token_ids (the first prompt), pretokenized,
                               choices [{index, prompt_token_ids, token_ids, logprobs, candidates, masks,
                               text, finish_reason}],
                               model, weights, weight_version, cached_tokens, cache_salt, data_parallel_rank,
                               max_tokens, status, cancelled, running. Refused calls have no choices.
    sim.state()                running, waiting, held {name: count}, paused, healthy, weights,
                               weight_version, requests, cancelled, prompt_tokens, cached_tokens,
                               stale_hits, health_calls, kv_usage, scripts
    sim.wait(hold="a")         until `count` (1) calls are held there; or running=N, waiting=N,
                               requests=N (at least); fails after timeout_s (10)
    sim.release("a")           with no name, every hold in use
    sim.configure(healthy=...) changes options, except the template, tokens and cache size
    sim.reset()                back to the first options, with no tap, scripts or cache
    sim.kill()                 drops every connection and stops listening
    sim.tokenizer              encode(text), decode(ids)
"""

from gateway.simulator.options import Options
from gateway.simulator.server import Simulator, running
from gateway.simulator.tokenizer import special_tokens_in

__all__ = ["Options", "Simulator", "running", "special_tokens_in"]
