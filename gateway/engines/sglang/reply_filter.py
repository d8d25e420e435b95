"""Taking out of SGLang's reply what only Pane asked for."""

import re

import msgspec

from gateway.engines.json_search import STRING, without_ids, without_logprobs
from gateway.engines.progress import FINISH, USAGE, Progress
from gateway.engines.sglang.capture import Asked

_EXTENSION_KEY = b',"sglext":'  # the last key of its reply or event
_CHOICE_IDS_LEFT = re.compile(rb',"(?:prompt_)?token_ids":null')
_NO_CHOICES = b'"choices":[]'
# With a parser, a token whose text is held back gets an event for its logprob alone.
_SAYS_NOTHING = b'"delta":{"reasoning_content":null},"logprobs":null,"finish_reason":null'
# Nearly every event is one token's text or logprob. Knowing it whole is cheaper than searching it for each key.
_TOKEN_EVENT = re.compile(
    rb'(data: \{"id":[^\[]*+\[\{"index":\d++,"delta":\{(?:"\w++":(?:null|%s),?)++\},"logprobs":)'
    rb'(?:null|\{"content":\[\{"token":%s,[^}]*+\}\]\})'
    rb'(,"finish_reason":null,"matched_stop":null\}\](?:,"usage":null)?\}\n\n)' % (STRING, STRING)
)


class SglangReplyFilter(Progress):
    def __init__(self, asked: Asked, choices: int) -> None:
        super().__init__(choices)
        self._asked = asked

    def whole(self, body: bytes) -> bytes:
        visible = self._hide(self._with_own_extension(body))
        if self._asked.hides_meta_info or self._asked.top_logprobs is not None:
            visible = self._without_signals(visible)
        self._watch(visible)
        return visible

    def _without_signals(self, body: bytes) -> bytes:
        try:
            reply = msgspec.json.decode(body)
        except ValueError:
            return body
        for choice in reply.get("choices") or ():
            if self._asked.hides_meta_info:
                choice.pop("meta_info", None)
            for entry in (choice.get("logprobs") or {}).get("content") or ():
                entry["top_logprobs"] = entry["top_logprobs"][: self._asked.top_logprobs]
        return msgspec.json.encode(reply)

    def plain_event(self, chunk: bytes) -> bytes | None:
        if not self._is_one_event(chunk):
            return None
        if not self._asked.logprobs and (event := _TOKEN_EVENT.fullmatch(chunk)):
            visible = event[1] + b"null" + event[2]
        elif self._ends_nothing(chunk):
            visible = self._hide(chunk)
        else:
            return None
        return b"" if _SAYS_NOTHING in visible else visible

    def events(self, chunk: bytes) -> bytes:
        chunk = self._complete_events(chunk)
        if _EXTENSION_KEY in chunk:
            chunk = b"\n".join(map(self._with_own_extension, chunk.split(b"\n")))
        visible = self._hide(chunk)
        self._watch(visible)
        visible = self._without_false_end(visible)
        return (
            self._without_added_events(visible)
            if _NO_CHOICES in visible or _SAYS_NOTHING in visible
            else visible
        )

    def _hide(self, data: bytes) -> bytes:
        if not self._asked.logprobs:
            data = without_logprobs(data)
        if not self._asked.choice_ids:
            data = _CHOICE_IDS_LEFT.sub(
                b"", without_ids(without_ids(data, b'"prompt_token_ids"'), b'"token_ids"')
            )
        return data

    def _with_own_extension(self, document: bytes) -> bytes:
        """With only those parts of `sglext` that the harness asked for."""
        start = document.find(_EXTENSION_KEY)
        if start < 0:
            return document
        tail = b"{" + document[start + 1 :]
        try:
            last_keys = msgspec.json.decode(
                tail if self._asked.input_ids else without_ids(tail, b'"input_ids"')
            )
            extension = last_keys.pop("sglext") or {}
        except ValueError:  # it was cut short, which the caller finds out
            return document
        if self._asked.hides_experts:
            extension.pop("routed_experts", None)
        if not self._asked.output_ids:
            extension.pop("output_ids", None)
        if any(extension.values()):  # with several choices, an empty list comes along unasked
            last_keys["sglext"] = {name: value for name, value in extension.items() if value is not None}
        return document[:start] + b"," * bool(last_keys) + msgspec.json.encode(last_keys)[1:]

    def _was_added(self, line: bytes) -> bool:
        if _NO_CHOICES in line:
            return _EXTENSION_KEY not in line and not (self._asked.usage and USAGE.search(line))
        return _SAYS_NOTHING in line and not FINISH.search(line)
