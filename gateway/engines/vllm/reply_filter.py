"""Taking out of a reply what only Pane asked for, by searching its bytes.

A quote inside a JSON string is always escaped, so a pattern such as `"token_ids":[` can only match a key.
vLLM writes null for a field that was not asked for, and so does this module.
"""

import re
from dataclasses import dataclass

from gateway.engines.vllm.capture import Asked
from gateway.engines.vllm.reply import prompt_arrays_in

_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_OBJECT = rb'\{(?:[^{}"]++|%s|%%s)*+\}' % _STRING
_NESTED_OBJECT = _OBJECT % (_OBJECT % (_OBJECT % rb"(?!)"))  # logprobs nest three deep

_LOGPROBS_OPEN = re.compile(rb'"logprobs"\s*:\s*\{')
_LOGPROBS = re.compile(rb'"logprobs"\s*:\s*' + _NESTED_OBJECT)
_TOKEN_IDS = re.compile(rb'"token_ids"\s*:\s*\[[^\]]*+\]')
_VERSIONS = re.compile(rb'"weight_versions"\s*:\s*\[(?:[^\]"]++|%s)*+\]' % _STRING)
_REASONING = re.compile(rb'("reasoning(?:_content)?"\s*:\s*)' + _STRING)
_ONLY_REASONING = re.compile(rb'"delta"\s*:\s*\{(?:\s*"reasoning(?:_content)?"\s*:\s*null\s*,?)+\s*\}')
_FINISH = re.compile(rb'"finish_reason"\s*:\s*"(\w*)')
_MAY_BE_ADDED = re.compile(rb'"(?:delta"\s*:\s*\{\s*\}|choices"\s*:\s*\[\s*\])')
_USAGE = re.compile(rb'"usage"\s*:\s*\{')
_ERROR = re.compile(rb'^data:\s*\{\s*"error"', re.MULTILINE)
_TOTAL_TOKENS = re.compile(rb'"total_tokens"\s*:\s*(\d+)')
_COMPLETION_TOKENS = re.compile(rb'"completion_tokens"\s*:\s*(\d+)')
_OVERLOADED = re.compile(rb'"code"\s*:\s*503\b')
_FINGERPRINT = re.compile(rb'"system_fingerprint"\s*:\s*' + _STRING)
# Nearly every event is one token of text. Knowing it whole costs a fifth of searching it for each key.
_TEXT_EVENT = re.compile(
    rb'(data: \{"id":[^\[]*+\[\{"index":\d++,"delta":\{"\w++":%s\},)'
    rb'"logprobs":\{"content":\[\{"token":%s,[^}]*+\}\]\},'
    rb'"finish_reason":null,"token_ids":\[\d++\]\}\]\}\n\n' % (_STRING, _STRING)
)

_GOES_ON = b'"finish_reason":null'
_LONG_BYTES = 2048


def _without_prompt_ids(data: bytes) -> bytes:
    kept, position = [], 0
    for start, end in prompt_arrays_in(data):
        kept.append(data[position:start])
        position = end
    return b"null".join([*kept, data[position:]]) if kept else data


def _without_logprobs(data: bytes) -> bytes:
    if len(data) < _LONG_BYTES:
        return _LOGPROBS.sub(b'"logprobs":null', data)
    kept, position = [], 0
    while opens := _LOGPROBS_OPEN.search(data, position):
        # The pattern reads every token's entry. Where the next key is the one that vLLM puts there, skip to it.
        end = data.find(b'},"finish_reason":', opens.end()) + 1
        if not end or any(data.find(key, opens.end(), end) >= 0 for key in (b'"index":', b'"role":')):
            whole = _LOGPROBS.match(data, opens.start())
            if whole is None:
                break
            end = whole.end()
        kept.append(data[position : opens.start()])
        position = end
    return b'"logprobs":null'.join([*kept, data[position:]])


@dataclass(slots=True)
class ServerId:
    """A worker's latest `system_fingerprint`, as the key and its value. All its replies share this."""

    entry: bytes = b""


class VllmReplyFilter:
    def __init__(self, asked: Asked, choices: int, server_id: ServerId) -> None:
        self._server_id = server_id
        self._asked = asked
        self._text_only = not (asked.ids or asked.logprobs or asked.hides_reasoning)
        self._choices = choices
        self._partial: list[bytes] = []
        self._finishes = 0
        self._done = False
        self.failed = False
        self.aborted = False
        self.overloaded = False
        self.context_tokens: int | None = None

    @property
    def finished(self) -> bool:
        return self._finishes >= self._choices

    @property
    def ended_early(self) -> bool:
        return not (self.finished or self._done)

    def whole(self, body: bytes) -> bytes:
        visible = self._hide(body)
        self._watch(visible)
        return self._without_versions(visible)

    def plain_event(self, chunk: bytes) -> bytes | None:
        if self._partial or chunk.find(b"\n") != len(chunk) - 2 or not chunk.endswith(b"\n"):
            return None
        if self._text_only and (event := _TEXT_EVENT.fullmatch(chunk)):
            return event[1] + b'"logprobs":null,"finish_reason":null,"token_ids":null}]}\n\n'
        if chunk.count(b'"finish_reason"') != 1 or _GOES_ON not in chunk:
            return None
        visible = self._hide(chunk)
        return self._without_added_events(visible) if _MAY_BE_ADDED.search(visible) else visible

    def events(self, chunk: bytes) -> bytes:
        if self._partial or not chunk.endswith(b"\n\n"):
            chunk = self._complete_events(chunk)
        visible = self._hide(chunk)
        self._watch(visible)
        if self._finishes:
            visible = self._without_versions(visible)
        if self._finishes and self._server_id.entry and not self._asked.usage:
            visible = b"".join(map(self._with_fingerprint, visible.splitlines(keepends=True)))
        if b"[DONE]" in visible and visible.rstrip().endswith((b"data: [DONE]", b"data:[DONE]")):
            self._done = bool(self._finishes or self.failed)
            if not self._done:
                visible = visible[: visible.rindex(b"data:")]
        return self._without_added_events(visible) if _MAY_BE_ADDED.search(visible) else visible

    def _complete_events(self, chunk: bytes) -> bytes:
        self._partial.append(chunk)
        if b"\n" not in chunk:
            return b""
        data = b"".join(self._partial)
        ends = [at + len(blank) for blank in (b"\n\n", b"\n\r\n") if (at := data.rfind(blank)) >= 0]
        end = max(ends, default=0)
        self._partial = [data[end:]] if end < len(data) else []
        return data[:end]

    def _hide(self, data: bytes) -> bytes:
        asked = self._asked
        if not asked.ids:
            data = _without_prompt_ids(data)
        if not asked.logprobs or asked.hides_reasoning:  # logprobs would spell the reasoning out
            data = _without_logprobs(data)
        if not asked.ids or asked.hides_reasoning:
            data = _TOKEN_IDS.sub(b'"token_ids":null', data)
        if asked.hides_reasoning:
            data = _ONLY_REASONING.sub(b'"delta":{}', _REASONING.sub(rb"\1null", data))
        return data

    def _without_versions(self, data: bytes) -> bytes:
        return data if self._asked.versions else _VERSIONS.sub(b'"weight_versions":null', data)

    def _watch(self, data: bytes) -> None:
        if reasons := _FINISH.findall(data):
            self._finishes += len(reasons)
            self.aborted |= b"abort" in reasons
        elif b'"error"' in data and _ERROR.search(data):
            self.failed, self.overloaded = True, bool(_OVERLOADED.search(data))
        if self._finishes and (usage := _TOTAL_TOKENS.search(data)):
            sampled = int(match[1]) if (match := _COMPLETION_TOKENS.search(data)) else 0
            self.context_tokens = max(int(usage[1]) - sampled, 0) + sampled // self._choices
            self._server_id.entry = b"".join(_FINGERPRINT.findall(data)[-1:])

    def _with_fingerprint(self, line: bytes) -> bytes:
        """Asking for usage moves this key into the usage event, which is hidden. So it is put back."""
        if b'"system_fingerprint"' in line or not _FINISH.search(line):
            return line
        event, _, line_end = line.rpartition(b"}")
        return b"%s,%s}%s" % (event, self._server_id.entry, line_end)

    def _without_added_events(self, data: bytes) -> bytes:
        kept = []
        dropping = False
        for line in data.splitlines(keepends=True):
            dropping = dropping or self._was_added(line)
            if not dropping:
                kept.append(line)
            elif not line.strip():
                dropping = False
        return b"".join(kept)

    def _was_added(self, line: bytes) -> bool:
        empty = _MAY_BE_ADDED.search(line)
        if empty is None:
            return False
        if empty[0].startswith(b'"choices'):
            return not self._asked.usage and _USAGE.search(line) is not None
        # vLLM sends an event with nothing to say only in order to deliver its ids.
        wanted = self._asked.ids and not self._asked.hides_reasoning
        return not wanted and line.count(b'"delta"') == 1 and not _FINISH.search(line)
