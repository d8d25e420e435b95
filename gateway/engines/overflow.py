"""An overlong prompt, in the words of OpenAI and vLLM. Harnesses compact their context on those words alone."""

import msgspec


def overflow_message(limit: int) -> str:
    return (
        f"This model's maximum context length is {limit} tokens. However, your prompt contains at least "
        f"{limit + 1} input tokens, which exceeds this limit even without any output tokens. "
        f"Please reduce the length of the input prompt. (parameter=input_tokens, value={limit + 1})"
    )


def overflow_error(message: str) -> bytes:
    error = {"message": message, "type": "BadRequestError", "param": "input_tokens", "code": 400}
    return msgspec.json.encode({"error": error})
