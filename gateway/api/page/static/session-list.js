// The list of sessions: filtered, sorted and paged by the gateway.

import { getPage, spelt } from "./api.js";
import { badge, card, chip, el, empty, link, recorded, table } from "./dom.js";
import { totalOf, totals } from "./figures.js";
import { filtered } from "./filters.js";
import { count, exact, moment, reward } from "./format.js";
import { changed, filtersOf, groupPlace, rolloutsOf, sortLink } from "./place.js";

const PAGE = 50;
const MOST_KEYS = 20;
const STATE_TONES = { open: "good", cancelled: "warn", budget_exhausted: "warn" };

export const sessionList = (first) =>
  filtered(first, async (place) => {
    const [filters, sort, after] = [filtersOf(place), place.get("sort") ?? "-created_at", place.get("after")];
    const [{ items, next }, total] = await Promise.all([
      getPage("sessions", { ...filters, sort, limit: PAGE, ...(after && { after }) }),
      totalOf(filters),
    ]);
    const chosen = place.getAll("column");
    const toggled = (key) => (chosen.includes(key) ? chosen.filter((other) => other !== key) : [...chosen, key]);
    const keys = [...new Set([...metadataKeys(items), ...chosen])];
    const choices = keys.map((key) => chip(changed(place, { column: toggled(key), after }), recorded(key), chosen.includes(key)));
    const columns = [...Object.values(COLUMNS), ...chosen.map((key) => metadataColumn(key, filters))];
    return [
      totals(total, filters),
      card(
        "sessions",
        "Sessions",
        keys.length > 0 && el("div.chips", el("span.label", "Show metadata"), choices),
        sessionTable(items, columns, (column) => sortLink(place, sort, column.sort, column.label)),
        el(
          "div.pager",
          el("span.note", `${count(items.length)}${after ? " more" : ""} of ${count(total?.rollouts ?? 0)}`),
          chip({ view: "figures", ...filters }, "Chart these"),
          after && chip(changed(place, {}), "First page"),
          next && chip(changed(place, { after: next }), "Next page"),
        ),
      ),
    ];
  });

export function stateOf(session) {
  return [badge(session.state, STATE_TONES[session.state]), session.may_lack_turns && badge("may lack turns", "bad")];
}

function versionsOf({ oldest_version: oldest, newest_version: newest }) {
  if (newest == null) return "–";
  return oldest === newest ? exact(newest) : `${exact(oldest)}–${exact(newest)}`;
}

const flagged = (number, tone) => (number ? badge(count(number), tone) : "0");

/** `sort` is the name by which GET /sessions sorts on that column. */
export const COLUMNS = {
  session: { label: "Session", cell: ({ session_id }) => link({ session: session_id }, recorded(session_id)) },
  group: { label: "Group", cell: ({ group }) => (group == null ? "–" : link(groupPlace(group), recorded(group))) },
  state: { label: "State", cell: stateOf },
  reward: { label: "Reward", sort: "reward", cell: (session) => el("b", reward(session.reward)) },
  version: { label: "Version", sort: "weight_version", cell: versionsOf },
  turns: { label: "Turns", sort: "turns", cell: (session) => count(session.trace_count) },
  tokens: { label: "Sampled tokens", sort: "tokens", cell: (session) => count(session.completion_tokens) },
  untrainable: {
    label: "Untrainable",
    sort: "untrainable",
    cell: (session) => [flagged(session.untrainable_turns, "bad"), el("div.note", Object.keys(session.problems).join(", "))],
  },
  breaks: { label: "Breaks", sort: "breaks", cell: (session) => flagged(session.prefix_breaks, "warn") },
  created: { label: "Created", sort: "created_at", cell: (session) => el("time.note", moment(session.created_at)) },
};

export const metadataKeys = (sessions) => [...new Set(sessions.flatMap(({ metadata }) => Object.keys(metadata)))].sort().slice(0, MOST_KEYS);

/** The heading has the filter's name, so that a key such as `group` is not taken for the real column. */
export function metadataColumn(key, filters) {
  const label = `metadata.${key}`;
  const cell = ({ metadata }) => {
    if (!Object.hasOwn(metadata, key)) return "–";
    const [value, text] = [metadata[key], spelt(metadata, key)];
    const filterable = value === null || typeof value !== "object" || JSON.isRawJSON(value);
    return el("div.clipped", { title: text, dir: "auto" }, filterable ? link(rolloutsOf(filters, { [label]: text }), text) : text);
  };
  return { label, cell };
}

export function sessionTable(sessions, columns = Object.values(COLUMNS), sortable = ({ label }) => label) {
  if (!sessions.length) return empty("No sessions found.");
  return table(
    columns.map((column) => (column.sort ? sortable(column) : recorded(column.label))),
    sessions.map((session) => columns.map(({ cell }) => cell(session))),
    sessions.map((session) => session.session_id),
  );
}
