"""Many sessions' samples in one binary stream."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Annotated

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from gateway.api.store import Store, store_of
from gateway.http.bounds import MAX_IDS
from gateway.http.refusal import Refusal
from gateway.http.routes import RouteTable
from gateway.training.sample import Sample
from gateway.training.selection import SampleOptions

ARROW_STREAM = "application/vnd.apache.arrow.stream"

ROUTES = RouteTable("api")


class SampleQuery(SampleOptions, kw_only=True):
    session_ids: Annotated[list[str], msgspec.Meta(max_length=MAX_IDS)]


@ROUTES.post(
    "/samples",
    "Pack many sessions into an Arrow IPC stream",
    flush="listed",
    hands_out_turns=True,
    reply=ARROW_STREAM,
)
def query_samples(request: Request, body: SampleQuery) -> Response:
    """The stream has a row for each sample and a batch for each session.

    A batch's metadata holds `session_id` and `left_out`.
    """
    try:
        from gateway.api.arrow_stream import stream_of
    except ImportError as error:
        message = f"The gateway cannot write Arrow ({error}): pip install 'pane-gateway[arrow]'."
        raise Refusal(501, "arrow_missing", message) from error
    store = store_of(request)
    for session_id in body.session_ids:
        store.session(session_id)
    chunks = stream_of(_packed(store, body))
    # The first chunk is made before the reply begins, so that a failure can still get an error status.
    return StreamingResponse(itertools.chain([next(chunks)], chunks), media_type=ARROW_STREAM)


def _packed(store: Store, query: SampleQuery) -> Iterator[tuple[str, Mapping[str, int], list[Sample]]]:
    """A session that is deleted meanwhile breaks the stream, which is better than a gap."""
    latest = store.latest_versions()
    for session_id in query.session_ids:
        packer = store.packer(session_id)
        samples = list(packer.samples(query, latest))
        yield session_id, packer.left_out, samples
