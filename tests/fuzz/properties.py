"""Every property by name. Each takes an `Inputs`, and raises if the property does not hold."""

from tests.fuzz import blobs, replies, requests, sockets

PROPERTIES = {
    check.__name__: check
    for check in (
        requests.skim_and_splice,
        requests.skim_of_a_repeat,
        replies.stream_in_any_pieces,
        replies.whole_reply,
        replies.damaged_reply,
        sockets.http_client,
        sockets.frames,
        blobs.codec,
    )
}
