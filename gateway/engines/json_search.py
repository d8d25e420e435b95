"""Finding and taking out parts of an engine's reply by searching its bytes, which is far cheaper than parsing it.

A quote inside a JSON string is always escaped, so a pattern such as `"token_ids":[` can only match a key.
"""

import re
from collections.abc import Iterator

from gateway.engines.prompt_ids import PromptIds

STRING = rb'"(?:[^"\\]++|\\.)*+"'
_OBJECT = rb'\{(?:[^{}"]++|%s|%%s)*+\}' % STRING
NESTED_OBJECT = _OBJECT % (_OBJECT % (_OBJECT % rb"(?!)"))  # logprobs nest three deep

_ARRAY_OPENS = re.compile(rb"\s*:\s*\[")
_LOGPROBS_OPEN = re.compile(rb'"logprobs"\s*:\s*\{')
_LOGPROBS = re.compile(rb'"logprobs"\s*:\s*' + NESTED_OBJECT)
_LONG_BYTES = 2048


def id_arrays(data: bytes, key: bytes) -> Iterator[tuple[int, int]]:
    """Where each array of numbers under this quoted key opens and closes, found without reading the numbers."""
    position = 0
    while (found := data.find(key, position)) >= 0:
        position = found + len(key)
        if opens := _ARRAY_OPENS.match(data, position):
            position = data.find(b"]", opens.end()) + 1
            if not position:
                return
            yield opens.end() - 1, position


def without_ids(data: bytes, key: bytes) -> bytes:
    """With null in place of each such array."""
    kept, position = [], 0
    for start, end in id_arrays(data, key):
        kept.append(data[position:start])
        position = end
    return b"null".join([*kept, data[position:]]) if kept else data


def without_base64(data: bytes, key: bytes) -> bytes:
    """With null in place of each such string. Base64 has no escapes, so the next quote ends it."""
    kept, position = [], 0
    while (found := data.find(key + b':"', position)) >= 0:
        start = found + len(key) + 1
        kept.append(data[position:start])
        position = data.find(b'"', start + 1) + 1 or len(data)
    return b"null".join([*kept, data[position:]]) if kept else data


def lift_prompt_ids(raw: bytes, key: bytes) -> tuple[bytes, list[PromptIds]]:
    """Takes each such array out, and leaves its index in its place."""
    rest: list[bytes] = []
    prompts: list[PromptIds] = []
    position = 0
    for start, end in id_arrays(raw, key):
        rest += (raw[position:start], b"%d" % len(prompts))
        prompts.append(PromptIds(raw, start + 1, end - 1))
        position = end
    return b"".join([*rest, raw[position:]]), prompts


def without_logprobs(data: bytes) -> bytes:
    if len(data) < _LONG_BYTES:
        return _LOGPROBS.sub(b'"logprobs":null', data)
    kept, position = [], 0
    while opens := _LOGPROBS_OPEN.search(data, position):
        # The pattern reads every token's entry. Where the next key is the one that engines put there, skip to it.
        end = data.find(b'},"finish_reason":', opens.end()) + 1
        if not end or any(data.find(key, opens.end(), end) >= 0 for key in (b'"index":', b'"role":')):
            whole = _LOGPROBS.match(data, opens.start())
            if whole is None:
                break
            end = whole.end()
        kept.append(data[position : opens.start()])
        position = end
    return b'"logprobs":null'.join([*kept, data[position:]])


def payloads(stream: bytes) -> list[bytes]:
    """The data of each whole event but [DONE]."""
    lines = stream.split(b"\n")[:-1]  # what follows the last line end was cut short
    return [line[5:] for line in lines if line.startswith(b"data:") and line[5:13].strip() != b"[DONE]"]
