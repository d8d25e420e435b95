"""Taking out of a reply what only Pane asked for. vLLM writes null for a field that was not asked for, as this does."""

import re
from dataclasses import dataclass

from gateway.engines.json_search import STRING, without_base64, without_ids, without_logprobs
from gateway.engines.progress import FINISH, USAGE, Progress
from gateway.engines.vllm.capture import Asked
from gateway.engines.vllm.reply import PROMPT_KEY

_TOKEN_IDS = re.compile(rb'"token_ids"\s*:\s*\[[^\]]*+\]')
_VERSIONS = re.compile(rb'"weight_versions"\s*:\s*\[(?:[^\]"]++|%s)*+\]' % STRING)
_REASONING = re.compile(rb'("reasoning(?:_content)?"\s*:\s*)' + STRING)
_ONLY_REASONING = re.compile(rb'"delta"\s*:\s*\{(?:\s*"reasoning(?:_content)?"\s*:\s*null\s*,?)+\s*\}')
_MAY_BE_ADDED = re.compile(rb'"(?:delta"\s*:\s*\{\s*\}|choices"\s*:\s*\[\s*\])')
_FINGERPRINT = re.compile(rb'"system_fingerprint"\s*:\s*' + STRING)
# Up to 0.30 a stream says "tool_calls" after an abort too. A turn that the model ends has a last token to deliver.
_HIDDEN_ABORT = re.compile(rb'"finish_reason":"tool_calls","stop_reason":null,"token_ids":\[\]')
# Nearly every event is one token of text. Knowing it whole costs a fifth of searching it for each key.
_TEXT_EVENT = re.compile(
    rb'(data: \{"id":[^\[]*+\[\{"index":\d++,"delta":\{"\w++":%s\},)'
    rb'"logprobs":\{"content":\[\{"token":%s,[^}]*+\}\]\},'
    rb'"finish_reason":null,"token_ids":\[\d++\]((?:,"\w++":null)*+\}\](?:,"\w++":null)*+\}\n\n)'
    % (STRING, STRING)
)


@dataclass(slots=True)
class ServerId:
    """A worker's latest `system_fingerprint`, as the key and its value. All its replies share this."""

    entry: bytes = b""


class VllmReplyFilter(Progress):
    def __init__(self, asked: Asked, choices: int, server_id: ServerId) -> None:
        super().__init__(choices)
        self._server_id = server_id
        self._asked = asked
        self._text_only = not (asked.ids or asked.logprobs or asked.hides_reasoning)

    def whole(self, body: bytes) -> bytes:
        visible = self._hide(without_base64(body, b'"routed_experts"') if self._asked.hides_experts else body)
        self._follow(visible)
        return self._without_versions(visible)

    def plain_event(self, chunk: bytes) -> bytes | None:
        if not self._is_one_event(chunk):
            return None
        if self._text_only and (event := _TEXT_EVENT.fullmatch(chunk)):
            return event[1] + b'"logprobs":null,"finish_reason":null,"token_ids":null' + event[2]
        if not self._ends_nothing(chunk):
            return None
        visible = self._hide(chunk)
        return self._without_added_events(visible) if _MAY_BE_ADDED.search(visible) else visible

    def events(self, chunk: bytes) -> bytes:
        chunk = self._complete_events(chunk)
        visible = self._hide(chunk)
        self._follow(visible)
        if self._finishes:
            self.aborted |= bool(_HIDDEN_ABORT.search(chunk))
            visible = self._without_versions(visible)
        if self._finishes and self._server_id.entry and not self._asked.usage:
            visible = b"".join(map(self._with_fingerprint, visible.splitlines(keepends=True)))
        visible = self._without_false_end(visible)
        return self._without_added_events(visible) if _MAY_BE_ADDED.search(visible) else visible

    def _hide(self, data: bytes) -> bytes:
        asked = self._asked
        if not asked.ids:
            data = without_ids(data, PROMPT_KEY)
        if not asked.logprobs or asked.hides_reasoning:  # logprobs would spell the reasoning out
            data = without_logprobs(data)
        if not asked.ids or asked.hides_reasoning:
            data = _TOKEN_IDS.sub(b'"token_ids":null', data)
        if asked.hides_reasoning:
            data = _ONLY_REASONING.sub(b'"delta":{}', _REASONING.sub(rb"\1null", data))
        return data

    def _without_versions(self, data: bytes) -> bytes:
        return data if self._asked.versions else _VERSIONS.sub(b'"weight_versions":null', data)

    def _follow(self, data: bytes) -> None:
        if self._watch(data):
            self._server_id.entry = b"".join(_FINGERPRINT.findall(data)[-1:])

    def _with_fingerprint(self, line: bytes) -> bytes:
        """Asking for usage moves this key into the usage event, which is hidden. So it is put back."""
        if b'"system_fingerprint"' in line or not FINISH.search(line):
            return line
        event, _, line_end = line.rpartition(b"}")
        return b"%s,%s}%s" % (event, self._server_id.entry, line_end)

    def _was_added(self, line: bytes) -> bool:
        empty = _MAY_BE_ADDED.search(line)
        if empty is None:
            return False
        if empty[0].startswith(b'"choices'):
            return not self._asked.usage and USAGE.search(line) is not None
        # vLLM sends an event with nothing to say only in order to deliver its ids.
        wanted = self._asked.ids and not self._asked.hides_reasoning
        return not wanted and line.count(b'"delta"') == 1 and not FINISH.search(line)
