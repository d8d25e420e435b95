// One session: its figures, its timeline and tree, and the chosen turn in one of three tabs.

import { get } from "./api.js";
import { breaksTab } from "./breaks.js";
import { conversationTab } from "./conversation.js";
import { card, el, empty, fill, loader, stat } from "./dom.js";
import { count, duration, plural, ratio, reward } from "./format.js";
import { stateOf } from "./session-list.js";
import { timeline } from "./timeline.js";
import { tokensTab } from "./tokens-tab.js";
import { tree } from "./tree.js";

const TABS = { Conversation: conversationTab, Tokens: tokensTab, Breaks: breaksTab };

export function sessionView(place) {
  const view = el("div.stack", empty("Loading…"));
  loader(view, async () => {
    const outline = await get("ui/api/outline", { session: place.get("session") });
    const { session } = outline;
    const about = Object.entries({ ...(session.group && { group: session.group }), ...session.metadata });
    return [
      el("div.title", el("h1", session.session_id), stateOf(session), about.map(remark)),
      outline.nodes.length ? [figures(outline), explorer(outline, place)] : empty("This session has no turns yet."),
    ];
  })();
  return view;
}

function remark([name, value]) {
  const text = `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`;
  return el("span.note.clipped", { title: text }, text);
}

function figures({ session, nodes, paths, packing, timing }) {
  const leftOut = Object.entries(packing.left_out).map(([reason, turns]) => `${count(turns)} ${reason}`);
  return el(
    "div.stats",
    stat("Reward", reward(session.reward), session.finished_at ? "given at the finish" : "not finished"),
    stat("Turns", count(nodes.length), [plural(paths.length, "path"), ...leftOut].join(", ")),
    stat("Trained tokens", count(packing.trained_tokens), `of ${count(packing.tokens)} in ${plural(packing.samples, "sample")}`),
    stat("Packing ratio", ratio(packing.unpacked_tokens, packing.tokens), plural(session.prefix_breaks, "prefix break")),
    stat("Length", duration(timing.span[1] - timing.span[0]), `${duration(timing.model_s)} in the model`),
  );
}

function explorer({ session, nodes, paths, timing }, place) {
  const turns = new Map(nodes.map((node, index) => [node.trace_id, { ...node, number: index + 1 }]));
  const foremost = paths.filter((path) => path.label === paths[0].label);
  const longest = foremost.reduce((best, path) => (path.trace_ids.length >= best.trace_ids.length ? path : best));
  let turn = turns.get(place.get("turn")) ?? turns.get(longest.trace_ids.at(-1));
  let tab = Object.hasOwn(TABS, place.get("tab")) ? place.get("tab") : "Conversation";
  const detail = el("section.card.detail");
  const view = el(
    "div.stack",
    card("timeline", "Timeline", timeline(turns, timing, choose)),
    el("div.explorer", card("tree", "Tree", tree(turns, choose)), detail),
  );

  function choose(newTurn, newTab = tab) {
    [turn, tab] = [newTurn, newTab];
    history.replaceState(null, "", `#${new URLSearchParams({ session: session.session_id, turn: turn.trace_id, tab })}`);
    draw();
  }

  function draw() {
    for (const mark of view.querySelectorAll(".turn, .call")) mark.classList.toggle("chosen", mark.turn === turn);
    const tabs = Object.keys(TABS).map((name) =>
      el("button", { role: "tab", ariaSelected: name === tab, onclick: () => choose(turn, name) }, name),
    );
    fill(detail, el("div.tabs", { role: "tablist" }, tabs), TABS[tab](session.session_id, turn, turns));
    requestAnimationFrame(() => {
      const row = view.querySelector(".turn.chosen");
      const list = row.closest(".tall");
      const top = row.offsetTop - list.scrollTop;
      if (top < 0 || top > list.clientHeight - row.offsetHeight) list.scrollTop = row.offsetTop - list.clientHeight / 2;
    });
  }

  draw();
  return view;
}
