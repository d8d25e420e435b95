"""Following a chat or completions reply by searching its bytes. Each engine's reply filter builds on this."""

import re

_GOES_ON = b'"finish_reason":null'
FINISH = re.compile(rb'"finish_reason"\s*:\s*"(\w*)')
USAGE = re.compile(rb'"usage"\s*:\s*\{')
_ERROR = re.compile(rb'^data:\s*\{\s*"(?:error"|object"\s*:\s*"error")', re.MULTILINE)
_TOTAL_TOKENS = re.compile(rb'"total_tokens"\s*:\s*(\d+)')
_COMPLETION_TOKENS = re.compile(rb'"completion_tokens"\s*:\s*(\d+)')
_OVERLOADED = re.compile(rb'"code"\s*:\s*503\b')


class Progress:
    def __init__(self, choices: int) -> None:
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

    def _is_one_event(self, chunk: bytes) -> bool:
        return not self._partial and chunk.find(b"\n") == len(chunk) - 2 and chunk.endswith(b"\n")

    @staticmethod
    def _ends_nothing(event: bytes) -> bool:
        return event.count(b'"finish_reason"') == 1 and _GOES_ON in event

    def _complete_events(self, chunk: bytes) -> bytes:
        if not self._partial and chunk.endswith(b"\n\n"):
            return chunk
        self._partial.append(chunk)
        if b"\n" not in chunk:
            return b""
        data = b"".join(self._partial)
        ends = [at + len(blank) for blank in (b"\n\n", b"\n\r\n") if (at := data.rfind(blank)) >= 0]
        end = max(ends, default=0)
        self._partial = [data[end:]] if end < len(data) else []
        return data[:end]

    def _watch(self, data: bytes) -> bool:
        """Whether `data` holds the usage that follows a finish."""
        if reasons := FINISH.findall(data):
            self._finishes += len(reasons)
            self.aborted |= b"abort" in reasons
        elif b'"error"' in data and _ERROR.search(data):
            self.failed, self.overloaded = True, bool(_OVERLOADED.search(data))
        if not (self._finishes and (usage := _TOTAL_TOKENS.search(data))):
            return False
        sampled = int(match[1]) if (match := _COMPLETION_TOKENS.search(data)) else 0
        self.context_tokens = max(int(usage[1]) - sampled, 0) + sampled // self._choices
        return True

    def _without_false_end(self, events: bytes) -> bytes:
        """A [DONE] before any finish or error would pass the broken turn off as whole."""
        if b"[DONE]" in events and events.rstrip().endswith((b"data: [DONE]", b"data:[DONE]")):
            self._done = bool(self._finishes or self.failed)
            if not self._done:
                return events[: events.rindex(b"data:")]
        return events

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
        """Whether the engine sent this event only because of Pane's keys."""
        raise NotImplementedError
