"""The calls that the `pane` commands make to one gateway. They are not part of the public client."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import httpx
import msgspec

from gateway.client.arrow import ArrowReader
from gateway.client.connection import Connection, Endpoint, HttpRequest, HttpResponse, Json, Steps
from gateway.client.errors import PaneError
from gateway.client.sessions import batches

T = TypeVar("T")
# Takes one session's RecordBatch, and the counts of its turns that were left out, by reason.
TakeBatch = Callable[[Any, dict[str, int]], None]

TIMEOUT_S = 30.0
_PACKING_S = 270.0  # how much longer the gateway may stay silent while it packs samples


class CallFailed(Exception):
    """`cause` is the response that refused the call, a network error, or the ValueError of an unreadable answer."""

    def __init__(self, path: str, cause: HttpResponse | BaseException) -> None:
        super().__init__(path)
        self.path = path
        self.cause = cause


class AdminClient:
    """A method that takes a `shape` decodes the answer into that type."""

    def __init__(self, url: str, admin_key: str) -> None:
        self.url = url
        self._connection = Connection(Endpoint(admin_key, TIMEOUT_S))

    def close(self) -> None:
        self._connection.close()

    def health(self) -> Json:
        """A failing gateway answers 503, with the same fields as a healthy one."""
        return self._json("/health", Json, accepted=(503,))

    def metrics(self) -> str:
        return self._send("/metrics").content.decode(errors="replace")

    def admin(self, topic: str, shape: type[T]) -> T:
        """The topic is "workers", "processes" or "stalls"."""
        return self._json(f"/admin/{topic}", shape)

    def report(self, query: Mapping[str, object]) -> Json:
        return self._json(f"/report?{urlencode(query)}", Json)

    def page_data(self, view: str, **query: object) -> Json:
        """What the web page shows in one of its views."""
        return self._json(f"/ui/api/{view}?{urlencode(query)}", Json)

    def sessions(self, shape: type[T], query: Json) -> T:
        return self._json("/sessions", shape, query=query, silent_s=_PACKING_S)

    def stats(self, query: Json) -> Json:
        return self._json("/stats", Json, query=query)

    def session(self, session_id: str, shape: type[T]) -> T:
        return self._json(_session_path(session_id), shape)

    def is_finished(self, session_id: str) -> bool:
        """False also for a session that does not exist."""
        found = self._json(_session_path(session_id), object, accepted=(404, 410))
        # An invalid id such as "a/traces" names another route, which answers with a list.
        return isinstance(found, dict) and bool(found.get("finished_at"))

    def open_session(self, session_id: str | None, group: str | None, replay: Json | None) -> Json:
        """Unlike `Client.session`, this also joins a session that exists."""
        body = {"session_id": session_id, "group": group, **({"replay": replay} if replay else {})}
        return self._json("/sessions", Json, body=body)

    def finish(self, session_id: str, metadata: Json) -> None:
        self._json(f"{_session_path(session_id)}/finish", Json, body={"metadata": metadata})

    def tree(self, session_id: str) -> Json:
        return self._json(f"{_session_path(session_id)}/tree", Json)

    def trace(self, trace_id: str, shape: type[T]) -> T:
        return self._json(f"/traces/{quote(trace_id, safe='')}", shape)

    def sample(self, sample_id: str, shape: type[T]) -> T:
        """Also takes the id of a snapshot."""
        return self._json(f"/samples/{quote(sample_id, safe='', errors='replace')}", shape)

    def samples_as_json(self, session_id: str, shape: type[T], options: Json) -> tuple[T, dict[str, int]]:
        """The session's samples, and its turns left out by reason."""
        path = f"{_session_path(session_id)}/samples"
        reply = self._send(path, query=options, silent_s=_PACKING_S)
        with _asking(path):
            left_out = msgspec.json.decode(reply.headers["x-pane-left-out"])
            return msgspec.json.decode(reply.content, type=shape), left_out

    def samples_as_arrow(self, session_ids: list[str], options: Json, take: TakeBatch) -> None:
        """Hands each session to `take` as it arrives, so that an export need not fit into memory."""
        for some_ids in batches(session_ids):
            self._stream({"session_ids": some_ids, **options}, take)

    def _stream(self, body: Json, take: TakeBatch) -> None:
        reader = ArrowReader()

        def sink(chunk: bytes) -> None:
            for _, left_out, batch in reader.batches(chunk):
                take(batch, left_out)

        self._send("/samples", body=body, silent_s=_PACKING_S, sink=sink)
        with _asking("/samples"):
            reader.close()

    def _json(self, path: str, shape: type[T], **request: Any) -> T:
        reply = self._send(path, **request)
        with _asking(path):
            return msgspec.json.decode(reply.content, type=shape)

    def _send(self, path: str, accepted: tuple[int, ...] = (), **request: Any) -> HttpResponse:
        def steps() -> Steps[HttpResponse]:
            reply: HttpResponse = yield HttpRequest(self.url.rstrip("/") + path, any_status=True, **request)
            return reply

        with _asking(path):
            reply = self._connection.run(steps())
        if reply.status not in (200, *accepted):
            raise CallFailed(path, reply)
        return reply


def _session_path(session_id: str) -> str:
    """Dots are escaped too, or httpx would resolve the id ".." as a step up the path."""
    return "/sessions/" + quote(session_id, safe="", errors="replace").replace(".", "%2E")


@contextmanager
def _asking(path: str) -> Iterator[None]:
    try:
        yield
    except PaneError as error:
        raise CallFailed(path, error.__cause__ or error) from error
    except (httpx.InvalidURL, ValueError) as error:
        raise CallFailed(path, error) from error
