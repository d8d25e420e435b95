"""The page in Chromium, over a real gateway."""

import re
import shutil
import signal
from pathlib import Path
from urllib.parse import urlencode

import httpx
import pytest
from playwright.sync_api import expect

from gateway.simulator import Options, running
from tests.support.gateway import Gateway, eventually

INJECTOR = Path(__file__).parent.parent / "support" / "stall_injector.py"
HOSTILE = '<img src=x onerror="window.hacked=1"><script>window.hacked=1</script>'


def user(text):
    return {"role": "user", "content": text}


def talk(gateway, session_id, texts, messages=(), **keys):
    messages = list(messages)
    for text in texts:
        messages.append(user(text))
        reply = gateway.chat(session_id, messages, **keys).raise_for_status().json()
        messages.append(reply["choices"][0]["message"])
    return messages


def visit(page, gateway, **place):
    page.goto(f"{gateway.url}/ui#{urlencode(place)}")


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()


def test_the_overview_follows_workers_the_gate_and_the_version(page, gateway, sim, session_id):
    talk(gateway, session_id, ["One", "Two", "Three"])
    page.goto(f"{gateway.url}/ui/")
    [worker] = gateway.get("/admin/workers")
    expect(page.locator(".workers")).to_contain_text(sim.url)
    expect(page.locator(".workers")).to_contain_text(f"of {worker['kv_capacity_tokens']:,} tokens")
    expect(page.locator(".stat", has_text="Packing ratio")).to_contain_text(re.compile(r"[1-9]\.\d×"))  # noqa: RUF001
    expect(page.locator(".lag tbody tr")).to_have_count(3)
    gateway.post("/admin/pause")
    try:
        expect(page.locator(".stat", has_text="Gate")).to_contain_text("Paused")
    finally:
        gateway.post("/admin/resume", weight_version=7)
    expect(page.locator(".stat", has_text="Weight version").locator("strong")).to_have_text("7")


def test_search_finds_ids_groups_and_metadata(page, gateway):
    gateway.post("/sessions", session_id="find/50%_a&b", group="Apples", metadata={"task": "quince"})
    gateway.post("/sessions", session_id="find/other")
    talk(gateway, "find%2F50%25_a&b", ["Hello"])
    gateway.post("/sessions/find%2F50%25_a&b/finish", reward=0.75)
    visit(page, gateway, view="sessions")
    rows = page.locator("tbody tr")
    for search, found in [
        ("find/", 2),
        ("%_", 1),
        ("no such", 0),
        ("apples", 1),
        ("find/", 2),
        ("quince", 1),
    ]:
        page.get_by_role("searchbox").fill(search)
        expect(rows).to_have_count(found)
    expect(rows).to_contain_text("0.75")
    rows.get_by_role("link").first.click()
    expect(page.locator("h1")).to_have_text("find/50%_a&b")
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("quince")


def test_recorded_text_stays_text(page, gateway, sim):
    session_id = "<img src=x onerror=window.hacked=1>"
    gateway.post("/sessions", session_id=session_id, group=HOSTILE, metadata={HOSTILE: HOSTILE})
    sim.script(text=HOSTILE)
    messages = talk(gateway, session_id, [HOSTILE], headers={"x-pane-agent": "<b>agent"})
    talk(gateway, session_id, ["Again"], [user("Other"), messages[1]], headers={"x-pane-agent": "<b>agent"})
    visit(page, gateway, view="sessions")
    expect(page.locator("tbody")).to_contain_text(HOSTILE)
    page.get_by_role("link", name=session_id, exact=True).click()
    page.locator(".turn").first.click()
    expect(page.locator(".part")).to_have_text([HOSTILE, HOSTILE])
    expect(page.locator(".root h3").first).to_have_text("<b>agent")
    for tab, text in [("Tokens", HOSTILE), ("Breaks", "<img src"), ("Conversation", HOSTILE)]:
        open_tab(page, tab)
        expect(page.locator(".detail")).to_contain_text(text)
        expect(page.locator("main img, main script")).to_have_count(0)
    assert page.evaluate("window.hacked") is None
    with pytest.raises(Exception, match="TrustedHTML"), page.context.new_page() as other:
        other.goto(f"{gateway.url}/ui")
        other.evaluate("document.body.innerHTML = '<b>markup</b>'")


def test_the_tree_leads_to_each_branch_and_the_timeline_to_each_turn(page, gateway, session_id):
    trunk = talk(gateway, session_id, ["Trunk"])
    talk(gateway, session_id, ["Left"], trunk)
    talk(gateway, session_id, ["Right"], trunk)
    talk(gateway, session_id, ["Errand"], headers={"x-pane-agent": "scout"})
    visit(page, gateway, session=session_id)
    asked = page.locator(".message:not(.reply) .part")
    expect(page.locator(".root h3")).to_have_text(["main", "scout"])
    page.locator(".fork .turn").click()
    expect(asked).to_have_text(["Trunk", "Left"])
    page.locator(".turn", has_text="Turn 3").click()
    page.reload()
    expect(asked).to_have_text(["Trunk", "Right"])
    lefts = [call.bounding_box()["x"] for call in page.locator(".call").all()]
    assert len(set(lefts)) == 4 and lefts == sorted(lefts)
    page.locator(".lane").nth(1).locator(".call").click()
    expect(asked).to_have_text(["Errand"])
    expect(page.locator(".timeline")).to_contain_text(re.compile(r"model \d.*environment \d"))


def test_tokens_show_the_mask_and_logprobs_that_a_trainer_gets(page, gateway, session_id):
    messages = talk(gateway, session_id, ["One", "Two"])
    [sample] = gateway.samples(session_id)
    visit(page, gateway, session=session_id, tab="Tokens")
    expect(page.locator(".token")).to_have_count(len(sample["token_ids"]))
    shown = page.locator(".token").evaluate_all(
        "all => all.map(t => [t.title, t.matches('.trained'), getComputedStyle(t).backgroundColor])"
    )
    assert [int(re.match(r"id (\d+)", title)[1]) for title, _, _ in shown] == sample["token_ids"]
    assert [trained for _, trained, _ in shown] == sample["loss_mask"]
    logprobs = [
        float(found[1]) if (found := re.search(r"logprob (\S+),", title)) else 0 for title, _, _ in shown
    ]
    assert logprobs == pytest.approx(sample["logprobs"], abs=1e-4)
    assert len({colour for _, trained, colour in shown if trained}) > 5
    expect(page.locator(".tokens")).to_contain_text(messages[-1]["content"])


def test_a_break_is_a_diff_and_is_counted_by_kind(page, gateway, session_id):
    messages = talk(gateway, session_id, ["Keep 111"])
    talk(gateway, session_id, ["Go on"], [user("Keep 999"), messages[1]])
    visit(page, gateway, session=session_id, tab="Breaks")
    expect(page.locator(".break")).to_contain_text("harness_edit")
    assert "".join(page.locator(".token.expected").all_text_contents()).startswith("111")
    assert "".join(page.locator(".token.found").all_text_contents()).startswith("999")
    left, right = (side.bounding_box() for side in page.locator(".break .tokens").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]
    page.get_by_role("link", name="Overview").click()
    expect(page.locator(".kinds")).to_contain_text("harness_edit")


def test_a_long_session_is_shown_in_windows(page, gateway, session_id):
    talk(gateway, session_id, [f"Step {step}: " + "~ " * 1250 + "END" for step in range(42)])
    total = gateway.get(f"/sessions/{session_id}")["context_tokens"]
    assert total > 100_000
    responses = []
    page.on("response", lambda response: responses.append(response))
    visit(page, gateway, session=session_id)
    expect(page.locator("article")).to_have_count(2)
    page.get_by_role("button", name="First").click()
    expect(page.locator("article")).to_have_count(10)
    expect(page.locator(".part").first).not_to_contain_text("END")
    page.get_by_role("button", name="Show more").first.click()
    expect(page.locator(".part").first).to_contain_text("END")
    open_tab(page, "Tokens")
    expect(page.locator(".pager")).to_contain_text(f"{total:,} of {total:,}")
    page.locator(".strip").click()
    expect(page.locator(".pager")).to_contain_text(re.compile(r"Tokens 5\d,\d{3}"))
    expect(page.locator(".token")).to_have_count(1000)
    assert sum(len(response.body()) for response in responses if "/ui/api/" in response.url) < 150_000


def test_a_failed_turn_and_an_unknown_session_say_why(page, gateway, session_id):
    assert gateway.chat(session_id, [7, {"role": 1, "content": [{"odd": True}]}]).status_code == 400
    visit(page, gateway, session=session_id)
    expect(page.locator("article .failure")).to_contain_text("the worker answered 400")
    expect(page.locator(".part")).to_have_text(["7", '{"odd":true}'])
    visit(page, gateway, session="nobody")
    expect(page.get_by_role("alert")).to_contain_text("No session has the id 'nobody'")


def test_a_stall_opens_to_its_stacks(page, tmp_path, sim):
    order = tmp_path / "order"
    shutil.copy(INJECTOR, tmp_path / "sitecustomize.py")
    env = {"PYTHONPATH": str(tmp_path), "STALL_ORDER": str(order)}
    with Gateway(tmp_path, [sim.url], "--stall-cooldown-s=0", env=env) as gateway:
        beaten = re.compile(r'pane_event_loop_lag_seconds_count{process="recorder"} [1-9]')
        eventually(lambda: beaten.search(gateway.http.get("/metrics").text))  # it is watched from then on
        order.write_text("guilty_sleep")
        gateway.child("recorder").send_signal(signal.SIGUSR1)
        eventually(lambda: any("guilty_sleep" in (s["stacks"] or "") for s in gateway.get("/admin/stalls")))
        visit(page, gateway)
        stall = page.locator("details", has_text="guilty_sleep")
        stall.locator("summary").click()
        expect(stall).to_contain_text("ongoing")
        order.unlink()
        expect(stall).to_contain_text("recovered")
        expect(stall.locator("pre")).to_be_visible()


def test_the_key_is_asked_for_and_ids_stand_in_without_a_worker(page, tmp_path):
    key, urls = "the-admin-key-of-this-test", []
    with running(Options()) as sim, Gateway(tmp_path, [sim.url], env={"PANE_ADMIN_KEY": key}) as gateway:
        own = gateway.post("/sessions", session_id="locked")["api_key"]
        talk(gateway, "locked", ["Hello"], headers={"authorization": f"Bearer {own}"})
        sim.configure(tokenize=False)
        with httpx.Client(base_url=gateway.url, trust_env=False) as keyless:
            for route in (
                "outline",
                "conversation",
                "tokens",
                "token_text",
                "live_workers",
                "image",
            ):
                assert keyless.get(f"/ui/api/{route}?session=locked").status_code == 401
            assert keyless.get("/ui/missing.js").status_code == 404
        page.on("request", lambda request: urls.append(request.url))
        visit(page, gateway, session="locked", tab="Tokens")
        page.get_by_label("Admin key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("refused")
        page.get_by_label("Admin key").fill(key)
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text("locked")
        page.reload()
        expect(page.locator(".detail")).to_contain_text("Ids stand in")
        assert [*map(int, page.locator(".token").all_text_contents())] == gateway.samples("locked")[0][
            "token_ids"
        ]
        assert not any(key in url for url in (*urls, page.url))
        assert page.evaluate("localStorage.length") == 0
