"""The manual, held against the code."""

import argparse
import importlib
import re
from pathlib import Path
from typing import get_args

import pytest

from gateway.commands.cli import COMMANDS
from gateway.dialects.routes import MODEL_ROUTES
from gateway.runtime.settings import Settings, flag_of
from scripts import reference
from storage.vocabulary import Status

ROOT = Path(__file__).parent.parent
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def rows(page, heading):
    """The table rows under a heading, by the code in their first cell."""
    section = (ROOT / "docs" / page).read_text().split(f"## {heading}\n")[1].split("\n##")[0]
    return {
        name: row
        for row in section.splitlines()
        if row.startswith("| `")
        for name in re.findall(r"`([^`]+)`", re.split(r"(?<!\\)\|", row)[1])
    }


def test_the_generated_tables_are_up_to_date():
    page = reference.PAGE.read_text()
    assert page == reference.regenerated(page), "Run `make reference`."


def test_a_settings_row_has_its_flag_default_and_bound():
    row = rows("reference.md", "Settings")["kv_share"]
    assert row.startswith("| `kv_share` | `--kv-share` | `1` |") and row.endswith("Up to 16. |")


def test_a_routes_row_tells_required_keys_from_optional_ones():
    row = rows("reference.md", "Trainer routes")["POST /admin/resume"]
    assert "| **`weight_version`**, `kv` (`rebuild`), `workers`, `model` |" in row


def test_the_reference_lists_each_command_with_its_options():
    documented = {usage.split()[1]: row for usage, row in rows("reference.md", "Commands").items()}
    assert set(documented) == set(COMMANDS)
    settings = set(map(flag_of, Settings.__struct_fields__))
    for name in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"gateway.commands.{name}").add_arguments(parser)
        for flag in set(re.findall(r"--[\w-]+", parser.format_usage())) - settings:
            shared = documented["status"] if "filters are those of `pane status`" in documented[name] else ""
            assert flag in documented[name] + shared


def test_the_reference_lists_each_model_route():
    assert set(rows("reference.md", "Harness routes")) >= {f"POST /v1/{route}" for route in MODEL_ROUTES}


def test_the_reference_lists_each_error_code():
    source = "".join(path.read_text() for path in (ROOT / "gateway").rglob("*.py"))
    codes = set(re.findall(r'Refusal\(\s*[\w.]+,\s*"(\w+)"', source))
    assert set(rows("reference.md", "Errors")) == codes


def test_each_status_is_explained():
    assert set(rows("reference/samples.md", "Statuses")) == set(get_args(Status))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The anchors of a page's headings, as GitHub spells them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_one_place(page):
    def leads_there(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchors(target).count(anchor) == 1)

    links = re.findall(r"\]\((?!https?:)([^)]+)", prose(page))
    assert [link for link in links if not leads_there(link)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_named_files_exist(page):
    paths = re.findall(r"`((?:gateway|storage|probes|tests|deploy|bench|examples)/[\w./-]*)`", prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_architecture_maps_each_package():
    packages = {f"gateway/{path.parent.name}/" for path in ROOT.glob("gateway/*/__init__.py")}
    assert packages <= set(rows("architecture.md", "The tree"))
