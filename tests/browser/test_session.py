"""The page's view of one session."""

import base64
import hashlib
import re
import struct
import zlib
from typing import get_args
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from gateway.simulator import Options, running
from storage.vocabulary import IMAGE_MARK, BreakKind
from tests.browser.test_page import open_tab, talk, user, visit
from tests.support.cluster import cluster_on
from tests.support.gateway import Gateway, eventually

HEBREW = "שלום עולם!"


@pytest.fixture(autouse=True)
def requests_name_their_session(page):
    """A front for many shards routes by it."""
    urls = []
    page.on("request", lambda request: urls.append(urlsplit(request.url)))
    yield
    assert all("session" in parse_qs(url.query) for url in urls if url.path.startswith("/ui/api/"))


def red_png(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    head = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress((b"\0" + b"\xff\0\0" * width) * height)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (head, pixels, b"IEND")))


def image_part(data, mime="image/png"):
    text = data if isinstance(data, str) else base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": f"data:{mime};base64,{text}"}}


def edit(gateway, session_id, before, after):
    messages = talk(gateway, session_id, [before])
    talk(gateway, session_id, ["Go on"], [user(after), messages[1]])


def coloured(page, selector):
    return ["".join(page.locator(f"{selector}.{side}").all_text_contents()) for side in ("expected", "found")]


def fact(page, name):
    return page.locator(f".facts dt:text-is('{name}') + dd")


def test_images_show_behind_a_key_and_never_run(page, tmp_path, sim):
    key, image = "the-admin-key-of-this-test", red_png(300, 200)
    svg = b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9" onload="top.hacked=1"/>'
    with Gateway(tmp_path, [sim.url], env={"PANE_ADMIN_KEY": key}) as gateway:
        for name, parts in [
            ("seeing", [image_part(image), image_part(svg, "image/svg+xml")]),
            ("naming", [image_part(IMAGE_MARK + hashlib.sha256(image).hexdigest())]),
        ]:
            own = gateway.post("/sessions", session_id=name)["api_key"]
            gateway.chat(name, [user(parts)], headers={"authorization": f"Bearer {own}"})
        visit(page, gateway, session="seeing")
        page.get_by_label("Admin key").fill(key)
        page.keyboard.press("Enter")
        canvas = page.locator("figure canvas")
        pixel = canvas.evaluate("canvas => [...canvas.getContext('2d').getImageData(299, 199, 1, 1).data]")
        assert pixel == [255, 0, 0, 255]
        assert canvas.bounding_box()["height"] < 200
        canvas.click()
        assert canvas.bounding_box()["height"] == 200
        expect(page.locator("figure .failure")).to_contain_text("not an image")
        assert page.evaluate("window.hacked") is None
        visit(page, gateway, session="naming")
        expect(page.locator("figure .failure")).to_contain_text("does not hold this image")


def test_a_session_without_turns_shows_its_exact_values(page, gateway, session_id):
    metadata = {"group": "from-metadata", "id": 2**63 - 1, "nested": {"ids": [2**53 + 1]}}
    pins = {"temperature": 0.7}
    gateway.post("/sessions", session_id=session_id, group="real", metadata=metadata, sampling_params=pins)
    gateway.post(f"/sessions/{session_id}/finish", reward=12345.678)
    visit(page, gateway, session=session_id)
    expect(page.locator(".stat", has_text="Reward").locator("strong")).to_have_text("12345.678")
    expect(page.locator(".title .group a")).to_have_text("real")
    expect(fact(page, "Metadata").locator(".pair")).to_have_text(
        ["group: from-metadata", "id: 9223372036854775807", 'nested: {"ids":[9007199254740993]}']
    )
    expect(fact(page, "Pins")).to_have_text("temperature: 0.7")


def test_turns_show_their_rewards_notes_and_why_they_are_left_out(page, gateway, sim, session_id):
    talk(gateway, session_id, ["One"])
    sim.script(text="The reply that is kept")
    messages = talk(gateway, session_id, ["One", "Two"])
    talk(gateway, session_id, ["Judge"], messages, headers={"x-pane-kind": "aside"})
    gateway.chat(session_id, [user("No ids")], sim={"fault": "no_ids"})
    traces = gateway.traces(session_id)
    gateway.post(f"/sessions/{session_id}/finish", turn_rewards={traces[1]["trace_id"]: 0.123456})
    left_out = ["superseded", None, None, "aside", "untrainable"]
    assert gateway.samples(session_id)[0]["trace_ids"] == [trace["trace_id"] for trace in traces[1:3]]
    assert any(trace["notes"] for trace in traces)
    visit(page, gateway, session=session_id)
    expect(page.locator(".turn", has_text="reward 0.123456")).to_contain_text("Turn 2")
    for number, (trace, reason) in enumerate(zip(traces, left_out, strict=True), 1):
        page.locator(".turn", has_text=f"Turn {number}").click()
        article = page.locator("article.chosen")
        expect(article.locator("h3")).to_contain_text(f"Turn {number}")
        expect(article.locator(".left-out")).to_have_text(
            [re.compile(f"as {reason}: (?!undef)")] if reason else []
        )
        for remark in trace["problems"] + trace["notes"]:
            expect(article).to_contain_text(remark)


def test_a_fork_and_its_source_lead_to_each_other(page, gateway, session_id):
    talk(gateway, session_id, ["One", "Two"])
    fork = f"{session_id}-fork"
    gateway.post("/sessions", session_id=fork, replay={"session_id": session_id, "train": True})
    talk(gateway, fork, ["One", "Another"])
    visit(page, gateway, session=session_id)
    expect(fact(page, "Forks").get_by_role("link")).to_have_text([fork])
    fact(page, "Forks").get_by_role("link").click()
    expect(fact(page, "Fork of")).to_contain_text("1 of 2 calls replayed, 1 difference")
    expect(fact(page, "Fork of").locator("pre")).to_contain_text(["Two", "Another"])
    expect(page.locator("article").first).to_contain_text("Replayed from")
    page.locator("article").first.get_by_role("link").last.click()
    expect(page.locator("h1")).to_have_text(session_id)
    expect(page.locator(".turn.chosen")).to_contain_text("Turn 1")


def test_a_chosen_turn_comes_into_view_and_the_reader_keeps_their_place(page, gateway, session_id):
    talk(gateway, session_id, [f"Step {step}" for step in range(1, 121)], max_tokens=4)
    visit(page, gateway, session=session_id)
    heading = page.locator("article.chosen h3")
    for size, number in [((1320, 700), 110), ((1320, 700), 11), ((420, 700), 110)]:
        page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
        row = page.locator(f".turn:has(b:text-is('Turn {number}'))")
        row.click()
        expect(heading).to_contain_text(f"Turn {number}")
        expect(heading).to_be_in_viewport(ratio=1)
        expect(row).to_be_focused()
    page.reload()
    expect(heading).to_be_in_viewport(ratio=1)

    page.get_by_role("button", name="Earlier").click()
    expect(page.locator("article h3").first).to_contain_text("Turn 91")
    expect(page.get_by_role("button", name="Earlier")).to_be_focused()
    page.locator(".tabs").evaluate("tabs => tabs.scrollIntoView()")
    page.evaluate("getSelection().selectAllChildren(document.querySelector('h1'))")
    scrolled = page.evaluate("scrollY")
    page.get_by_role("tab", name="Breaks").press("Enter")
    expect(page.locator(".detail")).to_contain_text("no prefix breaks")
    expect(page.get_by_role("tab", name="Breaks")).to_be_focused()
    assert page.evaluate("[scrollY, getSelection().toString()]") == [scrolled, session_id]


def test_a_rollout_that_edits_its_history_opens_on_its_end(page, gateway, session_id):
    messages = talk(gateway, session_id, ["One", "Two", "Three", "Four"])
    talk(gateway, session_id, ["The end"], [user("One, shortened"), *messages[1:]])
    talk(gateway, session_id, ["Errand"], headers={"x-pane-agent": "scout"})
    visit(page, gateway, session=session_id)
    expect(page.locator("article.chosen")).to_contain_text("The end")
    page.locator(".turn", has_text="Turn 4").click()
    page.locator("article.chosen").get_by_role("button", name="Turn 5").click()
    expect(page.locator(".turn.chosen")).to_contain_text("Turn 5")


@pytest.mark.parametrize(
    ("before", "after", "differences"),
    [
        ("Keep 111 and the rest", "Keep 999 and the rest", ["111", "999"]),
        ("open the file", "open the first small file", ["", " first small"]),
        (
            "请你读这个文件然后告诉我里面有什么内容",
            "请你读这个网页然后告诉我里面有什么内容",
            ["文件", "网页"],
        ),
    ],
)
def test_a_break_is_explained_and_only_what_differs_is_coloured(
    page, gateway, session_id, before, after, differences
):
    edit(gateway, session_id, before, after)
    visit(page, gateway, session=session_id, tab="Breaks")
    expect(page.locator(".break .explanation")).to_contain_text("The harness changed")
    assert coloured(page, ".token") == differences
    expect(page.locator(".token.id")).to_have_count(0)
    open_tab(page, "Tokens")
    expect(page.locator(".tokens")).to_contain_text(after)


def test_every_kind_of_break_has_an_explanation(page, gateway):
    visit(page, gateway, session="nobody")
    kinds = page.evaluate("import('./ui/breaks.js').then(module => Object.keys(module.BREAK_KINDS))")
    assert set(kinds) == set(get_args(BreakKind))


def test_right_to_left_text_starts_at_the_right(page, gateway, session_id):
    talk(gateway, session_id, [f"{HEBREW}\nHello!"])
    visit(page, gateway, session=session_id)
    part = page.locator(".part").first
    first, mark, latin = part.evaluate(
        """(part, places) => places.map((at) => {
            const range = new Range();
            range.setStart(part.firstChild, at);
            range.setEnd(part.firstChild, at + 1);
            return range.getBoundingClientRect().x;
        })""",
        [0, HEBREW.index("!"), len(HEBREW) + 1],
    )
    assert latin + 100 < mark < first


def test_token_text_comes_from_live_workers_with_a_sign_of_loading(page, tmp_path):
    with (
        running(Options()) as dead,
        running(Options()) as live,
        Gateway(tmp_path, [dead.url, live.url]) as gateway,
    ):

        def kill(sim, left):
            sim.kill()
            eventually(lambda: sum(worker["healthy"] for worker in gateway.get("/admin/workers")) == left)

        talk(gateway, "spelt", ["Hello"])
        edit(gateway, "broken", "请你读这个文件然后告诉我", "请你读这个网页然后告诉我")
        gateway.traces("broken")
        kill(dead, left=1)
        held = []
        page.route("**/ui/api/token_text*", lambda route: held.append(route))
        with page.expect_request("**/ui/api/token_text*") as asked:
            visit(page, gateway, session="spelt", tab="Tokens")
        assert parse_qs(urlsplit(asked.value.url).query)["workers"] == [live.url]
        expect(page.get_by_role("status")).to_contain_text("Loading")
        held[0].continue_()
        expect(page.locator(".tokens")).to_contain_text("Hello")
        expect(page.get_by_role("status")).to_have_count(0)
        page.unroute_all()
        kill(live, left=0)
        visit(page, gateway, session="broken", tab="Breaks")
        expect(page.locator(".break")).to_contain_text("no worker is up")
        assert coloured(page, "mark") == ["文件", "网页"]


def test_a_turn_across_a_swap_shows_each_version(page, tmp_path, session_id):
    with Gateway(tmp_path, []) as gateway, cluster_on(gateway) as cluster:
        sim = cluster.add("a", return_weight_versions=True)
        answer = cluster.start_running(sim, session_id)
        cluster.pause("continue")
        sim.release(session_id)
        cluster.load_and_resume(1)
        size = len(cluster.trace_of(session_id, answer)["completion_token_ids"])
        visit(page, gateway, session=session_id)
        spans = f"version 0 for tokens 1.2, version 1 for tokens 3.{size}"
        expect(page.locator("article h3")).to_contain_text(re.compile(spans))
        open_tab(page, "Tokens")
        expect(page.locator(".token[title$='version 0']")).to_have_count(2)
        expect(page.locator(".token[title$='version 1']")).to_have_count(size - 2)
