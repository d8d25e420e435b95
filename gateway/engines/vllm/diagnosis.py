"""What `pane doctor` reads from vLLM, and which flags it advises."""

from functools import partial

from gateway.engines.client import EngineClient, EngineError
from gateway.engines.protocol import Diagnosis, Finding

DEV_MODE = "start vLLM with VLLM_SERVER_DEV_MODE=1"


async def logprobs_mode(client: EngineClient) -> Finding:
    try:
        info = await client.call("GET", "/server_info?config_format=json")
        mode = info["vllm_config"]["model_config"]["logprobs_mode"]
    except EngineError as error:
        if error.status != 404:
            raise
        return Finding(None, "/server_info is not served", DEV_MODE)
    except (LookupError, TypeError):
        return Finding(None, "/server_info does not name it")
    if mode in ("raw_logprobs", "processed_logprobs"):
        when = "before" if mode == "raw_logprobs" else "after"
        return Finding(True, f"{when} temperature and top-p; give `pane serve` --logprobs-mode {mode}")
    return Finding(False, f"{mode} are not logprobs", "start vLLM with --logprobs-mode processed_logprobs")


async def serves_post(client: EngineClient, path: str) -> Finding:
    """Asks with GET, which a route that exists refuses as 405 without acting."""
    try:
        await client.fetch("GET", path)
    except EngineError as error:
        if error.status == 405:
            return Finding(True, f"POST {path} is served (not called)")
        if error.status == 404:
            return Finding(False, f"{path} is not served", DEV_MODE)
        raise
    return Finding(None, f"{path} answers GET, unlike vLLM's")


DIAGNOSIS = Diagnosis(
    reading={
        "pause": partial(serves_post, path="/pause"),
        "cache reset": partial(serves_post, path="/reset_prefix_cache"),
        "logprobs mode": logprobs_mode,
    },
    if_too_old="no flag adds this: use vLLM 0.24 or newer, and no proxy that drops unknown keys",
    if_no_tool_parser="start vLLM with --enable-auto-tool-choice and the model's --tool-call-parser",
    if_no_cache_count="start vLLM with --enable-prompt-tokens-details and --enable-prefix-caching",
    if_no_cache="start vLLM with --enable-prefix-caching",
    if_ids_are_ignored="use vLLM 0.24 or newer, from 0.36 with --enable-prompt-token-ids, and no proxy that drops keys",
    if_template_fails="start vLLM with a --chat-template that renders each message in its place",
)
