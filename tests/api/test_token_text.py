"""The page's token text: whole characters, and only from the gateway's own live workers."""

import pytest

from gateway.api.page.token_text import pieces_of
from gateway.simulator import Options, running


@pytest.mark.parametrize(
    ("data", "texts"),
    [
        (b"ab", ["a", "b"]),
        ("你好!".encode(), ["你", "好", "!"]),
        ("你好吗".encode()[1:-1], [None, None, "好", None, None]),
        (b"\xff" * 9 + "é🙂".encode(), [*[None] * 9, "é", "🙂"]),
        (b"\xe4a", [None, "a"]),
    ],
)
def test_pieces_end_where_characters_end(data, texts):
    pieces = list(pieces_of(tuple(data), lambda ids: bytes(ids).decode(errors="replace")))
    assert [piece.text for piece in pieces] == texts
    assert bytes(id_ for piece in pieces for id_ in piece.ids) == data


def test_a_server_that_is_no_worker_is_not_asked(gateway, sim, session_id):
    gateway.chat(session_id, [{"role": "user", "content": "𓀀"}]).raise_for_status()
    [trace] = gateway.traces(session_id)
    query = {"session": session_id, "trace": trace["trace_id"]}
    with running(Options()) as stranger:
        assert gateway.get("/ui/api/token_text", workers=stranger.url, **query)["fault"] == "no worker is up"
    answer = gateway.get("/ui/api/token_text", workers=sim.url, **query)
    assert answer["fault"] is None and [list("𓀀".encode()), "𓀀"] in answer["runs"][0]
