"""The page as a view of a run of thousands of rollouts. Each figure is held against the API's."""

import re
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl

import pytest
from playwright.sync_api import expect

from tests.browser.test_page import talk, user, visit
from tests.support.cluster import cluster_on
from tests.support.gateway import Gateway

VERSIONS, GROUPS_A_VERSION, MEMBERS = 4, 125, 4
ROLLOUTS = VERSIONS * GROUPS_A_VERSION * MEMBERS
LOWEST, SEED, HEBREW = -12.34567, 2**63 - 1, "שלום עולם!"
COLUMNS = {
    "Rollouts": "rollouts",
    "Mean reward": "mean_reward",
    "Reward spread": "reward_std",
    "Turns": "turns",
    "Mean sampled tokens": "mean_completion_tokens",
    "Untrainable turns": "untrainable_share",
    "Prefix breaks": "breaks",
    "Packing ratio": "packing",
    "Logprob gap": "logprob_gap",
}

pytestmark = pytest.mark.timeout(300)  # the first test waits for the whole run to be made


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The gateway has restarted since the run, so no figure can come from a counter."""
    with Gateway(tmp_path_factory.mktemp("run"), []) as gateway, cluster_on(gateway) as cluster:
        fill(gateway, cluster)
        gateway.restart()
        yield gateway


def fill(gateway, cluster):
    sim = cluster.add("a")
    sim.script(fault="no_logprobs", match="Spoil", times=1000)

    def roll_out(number):
        group, member = divmod(number, MEMBERS)
        version, name = group // GROUPS_A_VERSION, f"r{number}"
        metadata = {"env": ["maze", "shop"][group % 2], "member": member, "heat": [1.0, 0.5][member % 2]}
        metadata |= {"seed": SEED, "group": "decoy", "hint": HEBREW} if number == 777 else {}
        gateway.post("/sessions", session_id=name, group=f"task-{group}", metadata=metadata)
        asked = ["Spoil" if number % 401 == 0 else f"Task {number}"]
        messages = talk(gateway, name, asked + ["More"] * (number % 25 == 1), max_tokens=4 + 2 * version)
        if number % 170 == 2:
            talk(gateway, name, ["Go on"], [user("Edited"), messages[1]])
        reward = 1 if group % 10 == 0 else version / 2 + number % 7 / 8
        if number % 500 != 499:
            gateway.post(f"/sessions/{name}/finish", reward=LOWEST if number == 777 else reward)

    for version in range(VERSIONS):
        first = version * GROUPS_A_VERSION * MEMBERS
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(roll_out, range(first, first + GROUPS_A_VERSION * MEMBERS)))
        [sample] = gateway.samples(f"r{first + 10}")
        shifted = [logprob - (version + 1) / 100 for logprob in sample["logprobs"]]
        samples = [{"sample_id": sample["sample_id"], "logprobs": shifted}]
        gateway.post(f"/sessions/r{first + 10}/logprob_check", samples=samples)
        cluster.swap(version + 1)


def stats(gateway, **query):
    rows = gateway.get("/stats", **query)["rows"]
    return [row | {"untrainable_share": row["untrainable_turns"] / row["turns"]} for row in rows]


def assert_shows(text, value):
    """The text is the value, rounded to as many digits as it shows."""
    if value is None:
        assert not re.search(r"\d", text)
        return
    digits = re.search(r"-?\d+(?:\.(\d+))?", text.replace(",", ""))
    value *= 100 if "%" in text else 1
    assert abs(float(digits[0]) - value) <= min(0.0501, 0.501 * 10 ** -len(digits[1] or "")), (text, value)


def assert_totals(page, row):
    expect(page.locator(".totals strong").first).to_have_text(f"{row['rollouts']:,}")
    tiles = page.locator(".totals .stat").all()
    assert len(tiles) == 6
    for tile in tiles:
        assert_shows(tile.locator("strong").inner_text(), row[COLUMNS[tile.locator(".label").inner_text()]])


def table(page, name):
    expect(page.locator(f".{name} tbody tr").first).to_be_visible()
    head, *body = page.locator(f".{name} tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )
    return [dict(zip((label.rstrip(" ↑↓") for label in head), cells, strict=True)) for cells in body]


def filters_in(address):
    place = dict(parse_qsl(address.partition("#")[2]))
    return {name: value for name, value in place.items() if name not in ("view", "sort")}


def expect_listed(page, gateway, **query):
    ids = [session["session_id"] for session in gateway.get("/sessions", limit=50, **query)]
    assert ids
    expect(page.locator(".sessions td:first-child")).to_have_text(ids)


def test_the_overview_charts_the_stored_run(page, run):
    visit(page, run)
    [total], rows = stats(run), stats(run, by="weight_version")
    assert (total["rollouts"], total["untrainable_rollouts"], len(rows)) == (ROLLOUTS, 5, VERSIONS)
    assert total["breaks"] > 0
    assert_totals(page, total)
    expect(page.locator(".chart")).to_have_count(6)
    for chart in page.locator(".chart").all():
        name = COLUMNS[chart.locator("figcaption").inner_text().removesuffix(" ± spread")]
        points = chart.locator(".point").all()
        for point, row in zip(points, rows, strict=True):
            version, reading = point.get_attribute("aria-label").split(": ")
            assert version == f"Version {row['key']}"
            assert_shows(reading.split(", ")[0], row[name])
    heights = [dot.bounding_box()["y"] for dot in page.locator(".of-reward circle").all()]
    assert heights == sorted(set(heights), reverse=True)
    page.locator(".of-untrainable .point").nth(2).click()
    expect_listed(page, run, weight_version=2, has="untrainable", sort="-untrainable")


@pytest.mark.parametrize("by", ["weight_version", "time", "group", "metadata.env", "metadata.heat"])
def test_each_figure_equals_the_apis_and_links_to_its_rollouts(page, run, by):
    visit(page, run, view="figures", by=by, min_reward=-1)
    shown = table(page, "figures")
    links = page.locator(".figures td:nth-child(2) a").evaluate_all("all => all.map(link => link.href)")
    for cells, address in zip(shown, links, strict=True):
        [row] = stats(run, **filters_in(address))
        for label, name in COLUMNS.items():
            assert_shows(cells[label], row[name])
    counts = [int(cells["Rollouts"].replace(",", "")) for cells in shown]
    if by == "time":
        assert sum(counts) == stats(run, min_reward=-1)[0]["rollouts"] or len(counts) == 50
    else:
        assert counts == [row["rollouts"] for row in stats(run, by=by, min_reward=-1)][:50]


def test_the_list_sorts_filters_and_pages_and_back_undoes_each_step(page, run):
    visit(page, run, view="sessions")
    expect_listed(page, run)
    heading = page.locator("th").get_by_role("link", name="Reward")
    heading.click()
    expect_listed(page, run, sort="-reward")
    heading.click()
    expect_listed(page, run, sort="reward")
    assert table(page, "sessions")[0]["Reward"] == str(LOWEST)

    page.get_by_label("Metadata", exact=True).fill("env=shop")
    page.keyboard.press("Enter")
    shop = {"metadata.env": "shop"}
    expect_listed(page, run, sort="reward", **shop)
    assert_totals(page, *stats(run, **shop))
    page.get_by_role("link", name="Next page").click()
    second = [session["session_id"] for session in run.get("/sessions", sort="reward", limit=100, **shop)][
        50:
    ]
    expect(page.locator(".sessions td:first-child")).to_have_text(second)
    page.get_by_label("Has", exact=True).select_option("untrainable")
    expect_listed(page, run, sort="reward", has="untrainable", **shop)

    page.go_back()
    expect(page.locator(".sessions td:first-child")).to_have_text(second)
    expect(page.get_by_label("Has", exact=True)).to_have_value("")
    last = page.get_by_role("link", name=second[-1], exact=True)
    last.click()
    expect(page.locator("h1")).to_have_text(second[-1])
    page.go_back()
    expect(last).to_be_in_viewport()
    page.get_by_role("link", name="metadata.env: shop").click()
    expect_listed(page, run, sort="reward")


def test_a_bad_filter_is_named_and_can_be_removed(page, run):
    visit(page, run, view="sessions", colour="red")
    expect(page.get_by_role("alert")).to_contain_text("colour")
    page.get_by_role("link", name="colour: red").click()
    expect_listed(page, run)


def test_chosen_metadata_is_exact_and_hides_nothing(page, run):
    visit(page, run, view="sessions", sort="reward")
    for key in ("seed", "group", "hint"):
        page.locator(".sessions .chips").get_by_role("link", name=key).click()
        expect(page.locator("th", has_text=f"metadata.{key}")).to_be_visible()
    page.reload()
    row = table(page, "sessions")[0]
    assert (row["Group"], row["metadata.group"], row["metadata.seed"]) == ("task-194", "decoy", str(SEED))
    expect(page.get_by_role("link", name=HEBREW)).to_have_css("direction", "rtl")
    page.get_by_role("link", name=str(SEED)).click()
    expect(page.locator(".sessions td:first-child")).to_have_text(["r777"])


def test_a_group_compares_its_members(page, run):
    visit(page, run, view="figures", by="group", sort="reward")
    page.locator(".figures td a").first.click()
    expect(page.locator("h1")).to_have_text("Group task-194")
    [total], members = stats(run, group="task-194"), run.get("/sessions", group="task-194", sort="-reward")
    assert_totals(page, total)
    for cells, member in zip(table(page, "members"), members, strict=True):
        assert (cells["Session"], float(cells["Reward"])) == (member["session_id"], member["reward"])
        assert_shows(cells["Reward less the mean"], member["reward"] - total["mean_reward"])
        assert_shows(cells["Sampled tokens"], member["completion_tokens"])
        assert "metadata.member" in cells and "metadata.env" not in cells
    visit(page, run, view="group", group="task-10")
    expect(page.locator(".heading .badge")).to_contain_text("all rewards are equal")


@pytest.mark.parametrize("view", ["overview", "sessions", "figures", "group"])
def test_a_narrow_window_does_not_scroll_sideways(page, run, view):
    page.set_viewport_size({"width": 390, "height": 800})
    visit(page, run, view=view, group="task-194")
    expect(page.locator(".totals")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 390
