"""The manual, held against the code."""

import argparse
import importlib
import re
from pathlib import Path
from typing import get_args

import msgspec
import pytest

from gateway.api import control, routes
from gateway.commands.cli import COMMANDS
from gateway.dialects.routes import MODEL_ROUTES
from gateway.runtime.settings import Settings, flag_of, is_key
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


def test_the_reference_lists_each_setting_with_its_flag_and_default():
    documented = rows("reference.md", "Settings")
    assert set(documented) == set(Settings.__struct_fields__)
    for field in msgspec.structs.fields(Settings):
        assert is_key(field.name) or f"`{flag_of(field.name)}`" in documented[field.name]
        if type(field.default) in (str, int, float):
            assert f"`{str(field.default).removesuffix('.0')}`" in documented[field.name]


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


def test_the_reference_lists_each_trainer_route():
    served = {
        method + " " + re.sub(r"{.*?}", "{id}", route.path)
        for route in (*control.ROUTES, *routes.ROUTES)
        if route.summary
        for method in route.methods - {"HEAD"}
    }
    assert set(rows("reference.md", "Trainer routes")) == served


def test_the_reference_lists_each_model_route():
    assert set(rows("reference.md", "Harness routes")) >= {f"POST /v1/{route}" for route in MODEL_ROUTES}


def test_the_reference_lists_each_error_code():
    source = "".join(path.read_text() for path in (ROOT / "gateway").rglob("*.py"))
    codes = set(re.findall(r'Refusal\(\s*[\w.]+,\s*"(\w+)"', source))
    assert set(rows("reference.md", "Errors")) == codes


def test_each_status_is_explained():
    assert set(rows("training.md", "Statuses")) == set(get_args(Status))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The anchors of a page's headings, as GitHub spells them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links_lead_to_one_place(page):
    def leads_there(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchors(target).count(anchor) == 1)

    links = re.findall(r"\]\((?!https?:)([^)]+)", prose(page))
    assert [link for link in links if not leads_there(link)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_files_exist(page):
    paths = re.findall(r"`((?:gateway|storage|probes|tests|deploy|bench|examples)/[\w./-]*)`", prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_architecture_maps_each_package():
    packages = {f"gateway/{path.parent.name}/" for path in ROOT.glob("gateway/*/__init__.py")}
    assert packages <= set(rows("architecture.md", "The tree"))
