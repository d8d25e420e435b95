"""Writes the tables of settings and of trainer routes in docs/reference.md. `make reference` runs it.

A setting's row comes from its field in `Settings`. A route's row comes from its summary, its types and its
handler's docstring, in which links are relative to docs/.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args, get_origin

import msgspec
from msgspec.inspect import Field, FloatType, IntType, ListType, LiteralType, Metadata, Type, UnionType

from gateway.api import control, routes
from gateway.api.control.workers import Worker
from gateway.api.views import Session, Trace
from gateway.fleet.worker import ListedWorker, WorkerSpec
from gateway.http.routes import TrainerRoute
from gateway.runtime.settings import MIB, Settings, flag_of, is_key
from gateway.training.sample import Sample
from gateway.training.selection import SampleOptions
from probes.stalls import Stall
from storage.queries import Filters

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"

# Sets of keys that several routes take, and the page that explains each.
SHARED_KEYS = {Filters: "[Filters](queries.md#filters)", SampleOptions: "[Options](training.md#options)"}
# Replies whose fields another page explains, and replies of several routes, whose fields stand below the table.
EXPLAINED_REPLIES = {
    Trace: "reference/samples.md#traces",
    Sample: "training.md#samples",
    Stall: "reference/monitoring.md#stalls",
}
SHARED_REPLIES = (Session, Worker)
# A bound above this only keeps a number exact, and would not help a reader.
LARGEST_BOUND_SHOWN = 1_000_000


def regenerated(page: str) -> str:
    for name, table in (("settings", settings_table()), ("routes", routes_table()), ("shapes", shapes())):
        opening, closing = f"<!-- {name}: written by `make reference` -->", f"<!-- end of {name} -->"
        before, rest = page.split(opening)
        page = f"{before}{opening}\n\n{table}\n\n{closing}{rest.split(closing)[1]}"
    return page


def settings_table() -> str:
    return _table(("Name", "Flag", "Default", "Meaning"), map(_setting_row, _fields_of(Settings)))


def routes_table() -> str:
    public = [route for route in (*control.ROUTES, *routes.ROUTES) if route.summary]
    public.sort(key=lambda route: (route.path.startswith("/admin/"), _path_of(route)))
    return _table(("Route", "Does", "Takes", "Answers"), map(_route_row, public))


def shapes() -> str:
    return "\n".join(f"- A `{shape.__name__}` is {_fields_in_braces(shape)}." for shape in SHARED_REPLIES)


def _table(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def _setting_row(field: Field) -> tuple[str, ...]:
    assert isinstance(field.type, Metadata) and field.type.extra_json_schema
    text = field.type.extra_json_schema["description"]
    choices = _choices_of(field.type)
    # In --help a description is plain text, so the names in it become code only here.
    names = "|".join(
        [r"--[\w-]+", r"PANE_\w+", r"/\w+", r"\b[a-z]+_[\w=]+", *(rf"\b{each}\b" for each in choices)]
    )
    meaning = re.sub(names, r"`\g<0>`", text)
    meaning = meaning[0].upper() + meaning[1:] + "."
    if choices and not all(each in text for each in choices):
        meaning += f" One of {', '.join(f'`{each}`' for each in choices)}."
    if bounds := _bounds_of(field.type):
        meaning += f" {bounds.capitalize()}."
    flag = "none" if is_key(field.name) else f"`{flag_of(field.name)}`"
    return f"`{field.name}`", flag, _setting_default(field), meaning


def _setting_default(field: Field) -> str:
    if field.default is False:
        return "off"
    if field.default in (None, msgspec.NODEFAULT):
        return "none"
    size = f" ({field.default // MIB:,} MiB)" if field.name.endswith("_bytes") else ""
    return f"`{_as_text(field.default)}`{size}"


def _route_row(route: TrainerRoute) -> tuple[str, ...]:
    does = " ".join([f"{route.summary}.", *route.details.split()])
    return (
        f"`{route.method} {_path_of(route)}`",
        does,
        _keys_of(route.body or route.query),
        _reply_of(route.reply),
    )


def _path_of(route: TrainerRoute) -> str:
    return re.sub(r"{.*?}", "{id}", route.path)


def _keys_of(struct: Any) -> str:
    if struct is None:
        return ""
    if (
        struct is ListedWorker
    ):  # its further fields are accepted only so that a listed worker can be sent back
        struct = WorkerSpec
    shared = [base for base in SHARED_KEYS if issubclass(struct, base)]
    explained = {name for base in shared for name in base.__struct_fields__}
    own = [_key(field) for field in _fields_of(struct) if field.name not in explained]
    return ", ".join([*(SHARED_KEYS[base] for base in shared), *own])


def _key(field: Field) -> str:
    if field.required:
        return f"**`{field.encode_name}`**"
    default = "" if field.default in (None, msgspec.NODEFAULT, []) else _as_text(field.default)
    facts = "; ".join(filter(None, (default and f"`{default}`", _bounds_of(field.type))))
    return f"`{field.encode_name}`" + (f" ({facts})" if facts else "")


def _reply_of(reply: Any) -> str:
    if isinstance(reply, str):
        return f"`{reply}`"
    if get_origin(reply) is list:
        item = _reply_of(get_args(reply)[0])
        return "A list" if item == "An object" else f"A list of {item}"
    if get_origin(reply) is dict:
        return "An object"
    if page := EXPLAINED_REPLIES.get(reply):
        return f"[`{reply.__name__}`]({page})"
    if reply in SHARED_REPLIES:
        return f"`{reply.__name__}`"
    return _fields_in_braces(reply)


def _fields_in_braces(struct: Any) -> str:
    return "`{" + ", ".join(struct.__struct_encode_fields__) + "}`"


def _fields_of(struct: Any) -> tuple[Field, ...]:
    info = msgspec.inspect.type_info(struct)
    assert isinstance(info, msgspec.inspect.StructType)
    return info.fields


def _plain(kind: Type) -> Type:
    """The type without its description, and without the None of an optional value."""
    while isinstance(kind, Metadata | UnionType):
        kind = kind.type if isinstance(kind, Metadata) else kind.types[0]
    return kind


def _choices_of(kind: Type) -> list[str]:
    kind = _plain(kind)
    return [str(value) for value in kind.values] if isinstance(kind, LiteralType) else []


def _bounds_of(kind: Type) -> str:
    kind = _plain(kind)
    if isinstance(kind, ListType) and kind.max_length:
        return f"up to {kind.max_length:,}"
    if not isinstance(kind, IntType | FloatType):
        return ""
    if kind.le is not None and kind.le <= LARGEST_BOUND_SHOWN:
        return f"up to {kind.le:,.0f}"
    return f"at least {kind.ge:g}" if kind.ge not in (None, 0, 1) else ""


def _as_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")


if __name__ == "__main__":
    PAGE.write_text(regenerated(PAGE.read_text()))
