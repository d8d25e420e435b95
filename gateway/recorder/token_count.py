"""Counting the tokens of a request's prompt."""

from gateway.engines.client import EngineError
from gateway.engines.parsing import read_request
from gateway.engines.protocol import Engine
from gateway.http.refusal import Refusal
from gateway.ipc.calls import CountTokens


async def count_tokens(call: CountTokens, engine: Engine) -> int:
    request = read_request(call.body, {})
    try:
        return len(
            (
                await engine.renderer(call.base_model).render(
                    request.messages, request.template_arguments, request.tools
                )
            ).ids
        )
    except EngineError as error:
        if error.refused:
            raise Refusal(400, "bad_request", f"The tokens cannot be counted: {error}") from error
        raise Refusal(503, "upstream_failed", f"The tokens could not be counted: {error}") from error
