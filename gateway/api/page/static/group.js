// One group: its members side by side, the best first.

import { getPage, spelt } from "./api.js";
import { badge, card, el, empty, link, loader, recorded } from "./dom.js";
import { totalOf, totals } from "./figures.js";
import { count, figure } from "./format.js";
import { rolloutsOf, sortLink } from "./place.js";
import { COLUMNS, metadataColumn, metadataKeys, sessionTable } from "./session-list.js";

const MOST_MEMBERS = 256;

export function groupView(place) {
  const view = el("div.stack", empty("Loading…"));
  const [filters, sort] = [{ group: place.get("group") ?? "" }, place.get("sort") ?? "-reward"];
  // An empty filter is no filter, so every session would pass for a member.
  if (!filters.group) return empty("The address names no group.");
  loader(view, async () => {
    const [{ items, next }, total] = await Promise.all([getPage("sessions", { ...filters, sort, limit: MOST_MEMBERS }), totalOf(filters)]);
    const equal = total?.equal_reward_groups > 0 && badge("all rewards are equal, so no member has an advantage", "warn");
    const title = el("div.heading", el("h1", "Group ", recorded(filters.group)), equal);
    if (!items.length) return [title, empty("No session is in this group.")];

    const differs = (key) => new Set(items.map(({ metadata }) => JSON.stringify(metadata[key]))).size > 1;
    const keys = metadataKeys(items);
    const shared = keys.filter((key) => !differs(key)).map((key) => `metadata.${key}: ${spelt(items[0].metadata, key)}`);
    const { session, state, reward, version, turns, tokens, untrainable, breaks } = COLUMNS;
    const columns = [session, state, reward, advantage(total), version, turns, tokens, untrainable, breaks];
    columns.push(...keys.filter(differs).map((key) => metadataColumn(key, filters)));
    return [
      title,
      shared.length > 0 && el("div.heading", shared.map((text) => el("span.note.clipped", { title: text }, recorded(text)))),
      totals(total, filters),
      card(
        "members",
        "Members",
        sessionTable(items, columns, (column) => sortLink(place, sort, column.sort, column.label)),
        next && el("p.note", `These are the first ${count(items.length)}. `, link(rolloutsOf(filters, { sort }), "List them all")),
      ),
    ];
  })();
  return view;
}

function advantage({ mean_reward: mean, min_reward: lowest, max_reward: highest }) {
  const reach = lowest === highest ? 0 : Math.max(highest - mean, mean - lowest);
  const cell = ({ reward }) => {
    if (reward == null) return "–";
    // The sums behind a mean leave a rounding error, which is no advantage.
    const above = Math.abs(reward - mean) > 1e-9 * reach && reach ? reward - mean : 0;
    const width = above && (50 * Math.abs(above)) / reach;
    const bar = el(`i.${above < 0 ? "bad" : "good"}`, { style: { width: `${width}%`, "margin-left": `${above < 0 ? 50 - width : 50}%` } });
    return el("div.advantage", el("div.meter", bar), `${above > 0 ? "+" : ""}${figure(above)}`);
  };
  return { label: "Reward less the mean", cell };
}
