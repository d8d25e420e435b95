// The figures of GET /stats, each with a link to the rollouts behind it.

import { get, spelt } from "./api.js";
import { el, link, stat } from "./dom.js";
import { count, figure, percent, plural, ratio } from "./format.js";
import { rolloutsOf } from "./place.js";

const BUCKETS_S = [1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 86400, 7 * 86400];
const MOST_BUCKETS = 60;
const MOST_ROWS = 10000;

/** The one row that sums up all the rollouts that pass. */
export const totalOf = async (filters) => (await get("stats", filters)).rows[0];

/** The rows by this key. Each gains `filters`, which select its rollouts, unless no filter can. */
export async function rowsBy(by, filters) {
  const width = by === "time" && (await bucketWidth(filters));
  const { rows, more } = await get("stats", { ...filters, by, limit: MOST_ROWS, ...(width && { bucket_s: width }) });
  const narrowed = (row) =>
    width
      ? { since: Math.max(row.key, filters.since ?? row.key), until: Math.min(row.key + width, filters.until ?? Infinity) }
      : { [by]: spelt(row, "key") };
  return { by, more, rows: rows.map((row) => ({ ...row, filters: row.key == null ? null : { ...filters, ...narrowed(row) } })) };
}

async function bucketWidth(filters) {
  const ends = await Promise.all(["created_at", "-created_at"].map((sort) => get("sessions", { ...filters, sort, limit: 1 })));
  const [first, last] = ends.map(([session]) => session?.created_at ?? 0);
  return BUCKETS_S.find((width) => (last - first) / width <= MOST_BUCKETS) ?? BUCKETS_S.at(-1);
}

/** `value` is null where there is nothing to measure. `rollouts` narrows and sorts the list that the figure links to. */
export const FIGURES = {
  rollouts: { label: "Rollouts", value: (row) => row.rollouts, text: count, rollouts: {} },
  reward: { label: "Mean reward", value: (row) => row.mean_reward, text: figure, rollouts: { has: "reward", sort: "reward" } },
  spread: { label: "Reward spread", value: (row) => row.reward_std, text: figure, rollouts: { has: "reward", sort: "-reward" } },
  turns: { label: "Turns", value: (row) => row.turns, text: count, rollouts: { has: "turns", sort: "-turns" } },
  length: { label: "Mean sampled tokens", value: (row) => row.mean_completion_tokens, text: figure, rollouts: { sort: "-tokens" } },
  untrainable: {
    label: "Untrainable turns",
    value: (row) => (row.turns ? row.untrainable_turns / row.turns : null),
    text: (share) => percent(share, 1),
    rollouts: { has: "untrainable", sort: "-untrainable" },
  },
  breaks: { label: "Prefix breaks", value: (row) => row.breaks, text: count, rollouts: { has: "breaks", sort: "-breaks" } },
  packing: { label: "Packing ratio", value: (row) => row.packing, text: (times) => ratio(times, 1), rollouts: { has: "turns", sort: "-turns" } },
  gap: { label: "Logprob gap", value: (row) => row.logprob_gap, text: figure, rollouts: { has: "check" } },
};

export function linked({ value, text, rollouts }, row, filters) {
  if (value(row) == null) return "–";
  return filters ? link(rolloutsOf(filters, rollouts), text(value(row))) : text(value(row));
}

export function totals(row, filters) {
  if (!row?.rollouts) return null;
  const tile = (which, note) => stat(which.label, linked(which, row, filters), note);
  const counted = (counts, name) =>
    Object.entries(counts)
      .filter(([, number]) => number)
      .map(([value, number], index) => [index > 0 && ", ", link(rolloutsOf(filters, { [name]: value }), `${count(number)} ${value}`)]);
  const equal = `${count(row.equal_reward_groups)} of ${plural(row.groups, "group")} all equal`;
  return el(
    "div.stats.totals",
    tile(FIGURES.rollouts, counted(row.ended, "state")),
    tile(FIGURES.reward, [
      row.rewarded ? `${figure(row.min_reward)} to ${figure(row.max_reward)}, spread\u00a0${figure(row.reward_std)}` : "none has a reward",
      row.groups > 1 && el("div", link({ view: "figures", by: "group", sort: "spread", ...filters }, equal)),
    ]),
    tile(FIGURES.turns, plural(row.completion_tokens, "sampled token")),
    tile(FIGURES.untrainable, row.untrainable_turns ? counted(row.problems, "problem") : "none"),
    tile(FIGURES.breaks, row.breaks ? `in ${plural(row.turns, "turn")}` : "none"),
    tile(FIGURES.packing, `${count(row.unpacked_tokens)} tokens in ${count(row.packed_tokens)}`),
  );
}
