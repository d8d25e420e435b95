// The turns as a tree. The longest chain stays in one column, and the others fork off it.

import { badge, el } from "./dom.js";
import { count, reward } from "./format.js";

export function tree(turns, choose) {
  const heights = new Map();
  for (const turn of [...turns.values()].reverse()) {
    heights.set(turn.trace_id, 1 + Math.max(0, ...turn.children.map((id) => heights.get(id))));
  }

  function chain(first) {
    const rows = [];
    for (let turn = first; turn; ) {
      const children = turn.children.toSorted((one, other) => heights.get(one) - heights.get(other));
      rows.push(row(turn, choose), children.slice(0, -1).map((fork) => el("div.fork", chain(turns.get(fork)))));
      turn = turns.get(children.at(-1));
    }
    return rows;
  }
  const roots = [...turns.values()].filter((turn) => !turn.parent_id);
  return el("div.tall", roots.map((root) => el("div.root", el("h3.clipped", root.agent), chain(root))));
}

export function flagsOf(turn) {
  return [
    turn.prefix_break && badge(turn.prefix_break.kind, "warn"),
    turn.status !== "complete" && badge(turn.status, turn.trainable ? "warn" : "bad"),
    turn.status === "complete" && !turn.trainable && badge("untrainable", "bad"),
    turn.superseded && badge("superseded"),
    ![null, "untrainable", "superseded"].includes(turn.left_out) && badge(turn.left_out),
    turn.reward != null && badge(`reward ${reward(turn.reward)}`, "reward"),
    turn.label.endsWith("summary") && badge("summary"),
  ];
}

function row(turn, choose) {
  const size = el("span.note", `${count(turn.prompt_tokens)} + ${count(turn.completion_tokens)}`);
  size.title = "Prompt and completion tokens";
  return el("button.turn", { turn, onclick: () => choose(turn) }, el("b", `Turn ${turn.number}`), flagsOf(turn), size);
}
