// The list of sessions, with search.

import { get } from "./api.js";
import { badge, button, card, el, empty, loader, table } from "./dom.js";
import { count, moment, reward } from "./format.js";

const PAGE = 50;
const TYPING_MS = 150;

export function sessionList(place) {
  const results = el("div");
  const placeholder = "Search ids, groups and metadata";
  const input = el("input", { type: "search", placeholder, ariaLabel: placeholder, value: place.get("search") ?? "" });
  const show = loader(results, async (start) => {
    const { sessions, more } = await get("ui/api/sessions", { search: input.value, start, limit: PAGE });
    const steps = [button("Newer", () => show(start - PAGE), !start), button("Older", () => show(start + PAGE), !more)];
    return [sessionTable(sessions), (start > 0 || more) && el("div.pager", steps)];
  });
  let typing;
  input.oninput = () => {
    history.replaceState(null, "", `#${new URLSearchParams({ view: "sessions", search: input.value })}`);
    clearTimeout(typing);
    typing = setTimeout(show, TYPING_MS, 0);
  };
  show(0);
  return card("sessions", "Sessions", input, results);
}

export function stateOf(session) {
  return [
    session.finished_at ? badge("finished") : badge("open", "good"),
    session.may_lack_turns && badge("may lack turns", "bad"),
  ];
}

export function sessionTable(sessions) {
  if (!sessions.length) return empty("No sessions found.");
  const rows = sessions.map((session) => [
    el("a", { href: `#${new URLSearchParams({ session: session.session_id })}` }, session.session_id),
    session.group ?? "–",
    stateOf(session),
    el("b", reward(session.reward)),
    count(session.trace_count),
    count(session.context_tokens),
    session.prefix_breaks ? badge(count(session.prefix_breaks), "warn") : "0",
    el("span.note", moment(session.created_at)),
  ]);
  return table(["Session", "Group", "State", "Reward", "Turns", "Context tokens", "Breaks", "Created"], rows);
}
