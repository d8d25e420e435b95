// Each prefix break as a side-by-side diff of the tokens around it.

import { spell } from "./api.js";
import { badge, el, empty, loader, pager } from "./dom.js";
import { count } from "./format.js";
import { tokenView, unspelt } from "./token-view.js";

const PAGE = 10;

export function breaksTab(session, chosen, turns) {
  const broken = [...turns.values()].filter((turn) => turn.prefix_break);
  if (!broken.length) return empty("This session has no prefix breaks.");
  const view = el("div");
  const show = loader(view, async (start) => [
    pager(start, PAGE, broken.length, "Breaks", show),
    await Promise.all(broken.slice(start, start + PAGE).map((turn) => diff(session, turn, turns))),
  ]);
  const index = Math.max(0, broken.indexOf(chosen));
  show(index - (index % PAGE));
  return view;
}

async function diff(session, turn, turns) {
  const { kind, against, position, expected, found, expected_ids, found_ids } = turn.prefix_break;
  if (!expected_ids.length) {
    return el(
      "article.break",
      el("h3", `Turn ${turn.number}`, badge(kind, "warn")),
      el("p.note", `The token ids are those of turn ${turns.get(against).number}, but an image or other media differs.`),
    );
  }
  const { texts, fault } = await spell(session, turn.trace_id, [...expected_ids, ...found_ids]);
  let same = 0;
  while (same < expected_ids.length && expected_ids[same] === found_ids[same]) same++;
  const side = (tone, heading, ids, recorded) => {
    const tokens = ids.map((id, at) => tokenView(id, texts[id], at < same ? "masked" : tone, `position ${position - same + at}`));
    return el("div", el("p.note", heading), el("div.tokens", tokens), fault && recorded && el("pre", recorded));
  };
  return el(
    "article.break",
    el("h3", `Turn ${turn.number}`, badge(kind, "warn"), el("span.note", `at position ${count(position)}`)),
    unspelt(fault),
    el(
      "div.halves",
      side("expected", `Turn ${turns.get(against).number} had`, expected_ids, expected),
      side("found", `Turn ${turn.number} was given`, found_ids, found),
    ),
  );
}
