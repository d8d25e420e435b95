"""What the overview says of the gate, the workers and packing, and how it refreshes."""

import pytest
from playwright.sync_api import expect

from tests.browser.test_page import talk, user, visit
from tests.support.cluster import cluster_on
from tests.support.gateway import Gateway


@pytest.fixture
def gateway(tmp_path):
    with Gateway(tmp_path, []) as started:
        yield started


def test_the_headline_says_whether_a_request_would_be_served(page, gateway):
    visit(page, gateway)
    gate = page.locator(".stat", has_text="Gate")
    expect(gate.locator("strong.bad")).to_have_text("No worker can serve")
    with cluster_on(gateway) as cluster:
        sims = [cluster.add(name) for name in "abc"]
        expect(gate.locator("strong.good")).to_have_text("Open")
        cluster.pause("rewind", workers=["b"])
        expect(gate).to_contain_text("Open2 of 3 workers serving, 1 paused in rewind mode")
        cluster.pause("turn")
        expect(gate.locator("strong.warn")).to_contain_text("Paused")
        expect(page.locator(".workers [data-key=a]")).to_contain_text("turn mode")
        cluster.resume(None)
        for sim in sims:
            sim.kill()
        expect(gate.locator("strong.bad")).to_have_text("No worker can serve")


def test_a_drained_worker_has_no_sessions_and_may_shut_down(page, gateway, cluster):
    sim = cluster.add("a")
    talk(gateway, "seated", ["Hello"])
    cluster.add("b")
    cluster.drain("a")
    gateway.restart()
    assert (cluster.worker("a")["open_sessions"], cluster.worker("a")["context_tokens"]) == (0, 0)
    sim.kill()
    visit(page, gateway)
    expect(page.locator(".workers [data-key=a]")).to_contain_text("drainedshut down")
    expect(page.locator(".workers .bad")).to_have_count(0)
    expect(page.locator(".stat", has_text="Gate").locator("strong.good")).to_have_text("Open")


def test_packing_compares_the_same_turns(page, gateway, cluster):
    sim = cluster.add("a")
    gateway.chat("eight", [user("A long question. " * 50)], n=8).raise_for_status()
    sim.script(fault="no_logprobs", match="Spoil", times=4)
    for number in range(4):
        talk(gateway, f"spoilt-{number}", ["Spoil " * 900])
    visit(page, gateway)
    expect(page.locator(".stat", has_text="Untrainable turns").locator("strong")).to_have_text("33.3%")
    expect(page.locator(".stat", has_text="Packing ratio").locator("strong")).to_contain_text("1.0")


def test_a_refresh_keeps_the_selection_the_focus_and_the_scroll_position(page, gateway, cluster):
    cluster.add("a")
    talk(gateway, "first", ["Hello"])
    page.set_viewport_size({"width": 390, "height": 800})
    visit(page, gateway)
    first, workers = page.get_by_role("link", name="first", exact=True), page.locator(".workers .scroll")
    first.focus()
    page.locator(".workers code").evaluate("code => getSelection().selectAllChildren(code)")
    workers.evaluate("box => box.scrollLeft = 60")
    talk(gateway, "second", ["Hello"])
    cluster.add("b")
    expect(page.locator(".newest td:first-child")).to_have_text(["second", "first"])
    expect(page.locator(".workers code")).to_have_text(["a", "b"])
    expect(first).to_be_focused()
    assert page.evaluate("String(getSelection())") == "a"
    assert workers.evaluate("box => box.scrollLeft") == 60
