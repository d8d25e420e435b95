"""`pane show`: one session as a tree and a conversation."""

import argparse
from collections.abc import Iterator

from gateway.client.admin import AdminClient
from gateway.client.connection import Json
from gateway.commands.connecting import add_url, connect
from gateway.commands.replay_progress import replay_lines
from gateway.commands.table import table
from gateway.runtime.logs import printable

_PAGE_TURNS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("session", metavar="SESSION")
    add_url(parser)
    parser.add_argument(
        "--max-chars", type=int, default=400, metavar="N", help="of each message; 0 shows all (default: 400)"
    )


def run(arguments: argparse.Namespace) -> None:
    with connect(arguments.url) as gateway:
        _show(gateway, arguments.session, arguments.max_chars)


def _show(gateway: AdminClient, session_id: str, max_chars: int) -> None:
    outline = gateway.page_data("outline", session=session_id)
    nodes = {node["trace_id"]: node | {"number": number} for number, node in enumerate(outline["nodes"], 1)}
    rows = [_tree_row(node, nodes) for node in nodes.values()]
    print("\n".join(map(printable, [*_heading(outline), "", *table(rows, "no turns")])))
    for start in range(0, len(nodes), _PAGE_TURNS):
        page = gateway.page_data(
            "conversation", start=start, limit=_PAGE_TURNS, max_chars=max_chars, session=session_id
        )
        for turn in page["turns"]:
            if node := nodes.get(turn["trace_id"]):  # skips a turn that was recorded after the outline
                print("\n".join(map(printable, _turn(node, turn))))


def _heading(outline: Json) -> Iterator[str]:
    session, packing, timing = outline["session"], outline["packing"], outline["timing"]
    state = "finished" if session["finished_at"] else "not finished"
    if ended_by := session.get("ended_by"):
        state += ", cancelled" if ended_by == "cancelled" else f", stopped by {ended_by}"
    yield f"session  {session['session_id']}: {state}{', may lack turns' * session['may_lack_turns']}"
    yield f"reward   {'none' if session['reward'] is None else session['reward']}"
    left_out = "".join(f"; {count} turns {reason}" for reason, count in packing["left_out"].items())
    counts = "{samples}, with {trained_tokens} trained of {tokens} tokens".format_map(packing)
    yield f"samples  {counts}{left_out}"
    if timing:
        spent = (f"{timing[f'{part}_s']:.2f} s {part}" for part in ("model", "held", "environment"))
        yield f"time     {', '.join(spent)}"
    if replay := session.get("replay"):
        yield from replay_lines(replay, "replay   ")


def _tree_row(node: Json, nodes: dict[str, Json]) -> Json:
    return {
        "turn": node["number"],
        "after": nodes[node["parent_id"]]["number"] if node["parent_id"] else None,
        "agent": node["agent"],
        "label": node["label"],
        "prompt": node["prompt_tokens"],
        "sampled": node["completion_tokens"],
        "version": node["weight_version"],
        "ms": round(node["latency_ms"]),
        "break": node["prefix_break"] and node["prefix_break"]["kind"],
        "status": node["status"]
        + ", replayed" * bool(node.get("replay_of"))
        + ", superseded" * node["superseded"]
        + ", untrainable" * (not node["trainable"]),
    }


def _turn(node: Json, turn: Json) -> Iterator[str]:
    yield from ("", f"turn {node['number']} ({node['trace_id']})")
    yield from (f"  ! {problem}" for problem in node["problems"])
    if broken := node["prefix_break"]:
        yield f"  ! {broken['kind']} break at token {broken['position']}"
        for side in ("expected", "found"):
            yield f"    {side:<8} {broken[side] or broken[f'{side}_ids']!r}"
    for message in filter(None, (*turn["messages"], turn["reply"])):
        for part in message["parts"]:
            verbs = {"reasoning": " thinks", "tool_call": f" calls {part['name']}"}
            yield f"  {message['role']}{verbs.get(part['kind'], '')}:"
            # The bar marks recorded text, so that it cannot be mistaken for this command's own output.
            yield from (f"    | {line}" for line in part["text"].split("\n"))
            if more := part["chars"] - len(part["text"]):
                yield f"    and {more} more characters"
