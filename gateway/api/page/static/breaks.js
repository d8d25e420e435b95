// Each prefix break as a side-by-side diff of the tokens around it.

import { differing } from "./difference.js";
import { badge, el, empty, fill, pager } from "./dom.js";
import { count } from "./format.js";
import { paging } from "./paging.js";
import { pieceView, positionsOf, spell, unspelt } from "./token-view.js";

const PAGE = 10;
const TONES = ["expected", "found"];
export const BREAK_KINDS = {
  template: "The chat template wrote an earlier turn with other text than was sampled.",
  tokenization: "The text is the same, but the model sampled it in other pieces than the tokenizer chooses.",
  harness_edit: "The harness changed or removed an earlier message.",
  tools_changed: "The messages are the same, but the tools or the template arguments changed.",
  model_changed: "The messages are the same, but the model or the adapter changed.",
  prompt_truncated: "The request's truncate_prompt_tokens cut the prompt.",
  compaction: "The harness dropped earlier replies, or replaced them with a summary.",
  unexplained: "The conversation is unchanged, and no worker decoded the two sides when the turn was recorded.",
};

export function breaksTab(view, { session, turn: chosen, turns }) {
  const broken = [...turns.values()].filter((turn) => turn.prefix_break);
  if (!broken.length) return fill(view, empty("This session has no prefix breaks."));
  const breakView = async (turn) => {
    const { kind, position, expected_ids } = turn.prefix_break;
    const earlier = turns.get(turn.prefix_break.against);
    return el(
      `article.break.${turn === chosen ? "chosen" : ""}`,
      el("h3", `Turn ${turn.number}`, badge(kind, "warn"), expected_ids.length > 0 && el("span.note", `at position ${count(position)}`)),
      el("p.explanation", BREAK_KINDS[kind]),
      expected_ids.length
        ? await sides(session, turn, earlier)
        : el("p.note", `The token ids are those of turn ${earlier.number}, but an image or other media differs.`),
    );
  };
  const show = paging(view, "the tokens' text from a worker", async (start) => [
    pager(start, PAGE, broken.length, "Breaks", show),
    await Promise.all(broken.slice(start, start + PAGE).map(breakView)),
  ]);
  const index = Math.max(0, broken.indexOf(chosen));
  return show(index - (index % PAGE));
}

async function sides(session, turn, earlier) {
  const { position, expected, found, expected_ids, found_ids } = turn.prefix_break;
  const { runs, fault } = await spell(session, turn, { of_break: true });
  let same = 0;
  while (same < expected_ids.length && expected_ids[same] === found_ids[same]) same++;
  const windows = runs.map((run) => {
    const positions = positionsOf(run, position - same);
    const placed = run.map((piece, index) => ({ piece, start: positions[index] }));
    if (fault) return placed;
    // A window may begin or end inside a character. Such a part has no text, and is left off unless it is the break.
    const isShown = ({ piece, start }) => piece[1] !== null || start === position;
    return placed.slice(placed.findIndex(isShown), placed.findLastIndex(isShown) + 1);
  });
  const marks = differing(...windows.map((pieces) => pieces.map(({ piece }) => piece[0].join())));
  const recorded = fault && expected != null && found != null ? recordedTexts(expected, found) : [];
  const halves = [`Turn ${earlier.number} had`, `Turn ${turn.number} was given`].map((heading, side) => {
    const tokens = windows[side].map(({ piece, start }, index) => pieceView(piece, start, marks[side][index] ? TONES[side] : "masked", (at) => `position ${at}`));
    return el("div", el("p.note", heading), recorded[side], el("div.tokens", tokens));
  });
  return [unspelt(fault), el("div.halves", halves)];
}

/** The two sides as a worker decoded them when the turn was recorded, for when none is up now. */
function recordedTexts(...texts) {
  const characters = texts.map((text) => [...text.replace(/^\ufffd+|\ufffd+$/g, "")]);
  return differing(...characters).map((marks, side) =>
    el("pre", characters[side].map((character, at) => (marks[at] ? el(`mark.${TONES[side]}`, character) : character))),
  );
}
