// One session: its figures, its timeline and tree, and the chosen turn in one of three tabs.

import { get } from "./api.js";
import { breaksTab } from "./breaks.js";
import { conversationTab } from "./conversation.js";
import { card, el, empty, fill, link, loader, recorded, stat } from "./dom.js";
import { count, duration, plural, ratio, reward } from "./format.js";
import { groupPlace } from "./place.js";
import { sessionFacts } from "./session-facts.js";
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
    const group = session.group != null && el("span.note.group", "in the group ", link(groupPlace(session.group), recorded(session.group)));
    return [
      el("div.title", el("h1", recorded(session.session_id)), stateOf(session), group),
      figures(outline),
      await sessionFacts(session),
      outline.nodes.length ? explorer(outline, place) : empty("This session has no turns."),
    ];
  })();
  return view;
}

function figures({ session, nodes, paths, packing, timing }) {
  const leftOut = Object.entries(packing.left_out).map(([reason, turns]) => `${count(turns)} ${reason}`);
  const given = session.reward == null ? "none was given" : "given at the finish";
  return el(
    "div.stats.of-session",
    stat("Reward", reward(session.reward), session.finished_at ? given : "not finished", reward(session.reward).length > 12 ? "long" : ""),
    stat("Turns", count(nodes.length), [plural(paths.length, "path"), ...leftOut].join(", ")),
    timing && [
      stat("Trained tokens", count(packing.trained_tokens), `of ${count(packing.tokens)} in ${plural(packing.samples, "sample")}`),
      stat("Packing ratio", ratio(packing.unpacked_tokens, packing.tokens), plural(session.prefix_breaks, "prefix break")),
      stat("Length", duration(timing.span[1] - timing.span[0]), `${duration(timing.model_s)} in the model`),
    ],
  );
}

/** The main agent's last turn. After an edit of the history, that is seldom the end of the longest path. */
function endOf(paths, turns) {
  const ends = paths.filter((path) => path.label === paths[0].label).map((path) => turns.get(path.trace_ids.at(-1)));
  const isStray = (turn) => turn.superseded || turn.left_out === "after_finish";
  return ends.sort((one, other) => isStray(other) - isStray(one) || one.number - other.number).at(-1);
}

function explorer({ session, nodes, paths, timing }, place) {
  const turns = new Map(nodes.map((node, index) => [node.trace_id, { ...node, number: index + 1, reward: session.turn_rewards[node.trace_id] }]));
  let turn = turns.get(place.get("turn")) ?? endOf(paths, turns);
  let tab = Object.hasOwn(TABS, place.get("tab")) ? place.get("tab") : "Conversation";
  const tabs = Object.keys(TABS).map((name) => el("button", { role: "tab", onclick: () => go(turn, name) }, name));
  const panel = el("div", { role: "tabpanel" });
  const view = el(
    "div.stack",
    card("timeline", "Timeline", timeline(turns, timing, choose)),
    el("div.explorer", card("tree", "Tree", tree(turns, choose)), el("section.card.detail", el("div.tabs", { role: "tablist" }, tabs), panel)),
  );

  async function choose(newTurn) {
    await go(newTurn, tab);
    if (turn === newTurn) bringIntoView();
  }

  function bringIntoView() {
    const target = panel.querySelector("article.chosen") ?? panel;
    const { top, bottom } = target.getBoundingClientRect();
    if (top < 0 || (bottom > innerHeight && top > innerHeight / 3)) target.scrollIntoView({ block: top < 0 ? "start" : "nearest" });
  }

  function go(newTurn, newTab) {
    [turn, tab] = [newTurn, newTab];
    history.replaceState(history.state, "", `#${new URLSearchParams({ session: session.session_id, turn: turn.trace_id, tab })}`);
    return draw();
  }

  async function draw() {
    for (const mark of view.querySelectorAll(".turn, .call")) mark.classList.toggle("chosen", mark.turn === turn);
    for (const button of tabs) button.ariaSelected = button.textContent === tab;
    // A panel that shrank, if only while it loads, would drag the page's scroll position along.
    panel.style.minHeight = `${Math.min(panel.offsetHeight, innerHeight - panel.getBoundingClientRect().top)}px`;
    const content = el("div");
    fill(panel, content);
    await TABS[tab](content, { session, turn, turns, choose });
    // The first draw may end before the view is in the page.
    await new Promise(requestAnimationFrame);
    const row = view.querySelector(".turn.chosen");
    const list = row.closest(".tall");
    const top = row.offsetTop - list.scrollTop;
    if (top < 0 || top > list.clientHeight - row.offsetHeight) list.scrollTop = row.offsetTop - list.clientHeight / 2;
  }

  draw().then(() => place.has("turn") && bringIntoView());
  return view;
}
