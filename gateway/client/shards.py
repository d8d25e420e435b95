"""Which gateways there are, and which of them holds a session."""

import os
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar
from urllib.parse import quote

from gateway.client.connection import HttpRequest, Steps, Together
from gateway.client.errors import PaneError

T = TypeVar("T")

DEFAULT_URL = "http://127.0.0.1:8090"
_REMEMBERED_SESSIONS = 100_000


def session_url(shard_url: str, session_id: str) -> str:
    return f"{shard_url}/sessions/{quote(session_id, safe='')}"


class Shards:
    """A single gateway counts as one shard. Every session is on it, so no lookup is sent."""

    def __init__(self, url: str | Sequence[str] | None, front_url: str | None) -> None:
        if url is None or url == "":
            url = os.environ.get("PANE_URL", "").strip() or DEFAULT_URL
        self.urls = [_checked(each) for each in (url.split(",") if isinstance(url, str) else url)]
        if not self.urls or len(set(self.urls)) < len(self.urls):
            raise ValueError(f"Name each shard once, unlike {self.urls!r}.")
        front_url = os.environ.get("PANE_FRONT_URL", "").strip() if front_url is None else front_url
        self.front_url = _checked(front_url) if front_url else None
        self._homes: OrderedDict[str, str] = OrderedDict()

    def place(self, session_id: str) -> str:
        """The shard for a new session. It depends on the id alone, so that all clients choose the same shard."""
        return sorted(self.urls)[zlib.crc32(session_id.encode()) % len(self.urls)]

    def check_unused_elsewhere(self, session_id: str, home: str) -> Steps[None]:
        """A client with another list of shards may have put this id elsewhere. Shards that are down are skipped."""
        others = [url for url in self.urls if url != home]
        outcomes = yield Together([_caught(_look_for(url, [session_id])) for url in others])
        if holders := [url for url, lacking in zip(others, outcomes, strict=True) if lacking == {}]:
            raise PaneError(
                f"The session {session_id!r} is already on {holders[0]}.", "session_exists", status=409
            )

    def remember(self, session_id: str, url: str) -> None:
        if len(self.urls) > 1:
            self._homes[session_id] = url
            if len(self._homes) > _REMEMBERED_SESSIONS:
                self._homes.popitem(last=False)

    def forget(self, session_id: str) -> str | None:
        return self._homes.pop(session_id, None)

    def find(self, session_ids: Iterable[str]) -> Steps[dict[str, str]]:
        """The URL of each session's shard."""
        if len(self.urls) == 1:
            return dict.fromkeys(session_ids, self.urls[0])
        homes = {session_id: self._homes.get(session_id, "") for session_id in session_ids}
        if not (unknown := [session_id for session_id, url in homes.items() if not url]):
            return homes
        answers, failures = yield from ask_each(self.urls, lambda url: _look_for(url, unknown))
        for session_id in unknown:
            homes[session_id] = _holder(session_id, answers, failures)
            self.remember(session_id, homes[session_id])
        return homes

    def home_of(self, session_id: str) -> Steps[str]:
        """The URL of the session's shard."""
        return (yield from self.find([session_id]))[session_id]

    def url_of(self, session_id: str) -> Steps[str]:
        """The URL of the session itself, on its shard."""
        return session_url((yield from self.home_of(session_id)), session_id)


def ask_each(
    urls: Iterable[str], steps_for: Callable[[str], Steps[T]]
) -> Steps[tuple[dict[str, T], dict[str, PaneError]]]:
    """Asks all shards at once, and returns the results and the failures by URL.

    With a single gateway, a failure is raised instead.
    """
    urls = list(urls)
    if len(urls) == 1:
        return {urls[0]: (yield from steps_for(urls[0]))}, {}
    outcomes = dict(zip(urls, (yield Together([_caught(steps_for(url)) for url in urls])), strict=True))
    failures = {url: outcome for url, outcome in outcomes.items() if isinstance(outcome, PaneError)}
    return {url: outcome for url, outcome in outcomes.items() if url not in failures}, failures


def ask_all(urls: Iterable[str], steps_for: Callable[[str], Steps[T]], otherwise: str) -> Steps[dict[str, T]]:
    """As `ask_each`, but if any shard fails this raises, with a message that begins with `otherwise`."""
    results, failures = yield from ask_each(urls, steps_for)
    if failures:
        raise failure_of(failures, otherwise)
    return results


def failure_of(failures: Mapping[str, PaneError], consequence: str) -> PaneError:
    first = next(iter(failures.values()))
    causes = "".join(f"\n  {url}: {error}" for url, error in failures.items())
    return PaneError(consequence + causes, first.code, status=first.status, shards=list(failures))


def _caught(steps: Steps[T]) -> Steps[T | PaneError]:
    try:
        return (yield from steps)
    except PaneError as error:
        return error


def _look_for(url: str, session_ids: list[str]) -> Steps[dict[str, PaneError]]:
    """The sessions that this shard lacks, each with the error that the shard gave for it."""
    lacking = {}
    for session_id in session_ids:
        try:
            yield HttpRequest(session_url(url, session_id))
        except PaneError as error:
            if error.code != "session_not_found" and error.status != 410:
                raise
            lacking[session_id] = error
    return lacking


def _holder(session_id: str, answers: dict[str, dict[str, PaneError]], failures: dict[str, PaneError]) -> str:
    holders = [url for url, lacking in answers.items() if session_id not in lacking]
    if len(holders) > 1:
        message = f"The session {session_id!r} is on several shards: {', '.join(holders)}."
        raise PaneError(message, "session_split", shards=holders)
    if holders:
        return holders[0]
    if failures:
        raise failure_of(failures, f"The session {session_id!r} may be on a shard that cannot be asked.")
    raise max((lacking[session_id] for lacking in answers.values()), key=lambda error: error.status == 410)


def _checked(url: str) -> str:
    url = url.strip().rstrip("/")
    if not url.startswith(("http://", "https://")):
        raise ValueError(f"A gateway's URL begins with http:// or https://, unlike {url!r}.")
    return url
