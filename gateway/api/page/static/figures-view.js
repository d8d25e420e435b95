// The run's figures by version, time, group or a metadata key.

import { get } from "./api.js";
import { charts } from "./charts.js";
import { badge, card, chip, el, empty, link, pager, recorded, table } from "./dom.js";
import { FIGURES, linked, rowsBy, totalOf, totals } from "./figures.js";
import { filtered } from "./filters.js";
import { count, moment } from "./format.js";
import { changed, filtersOf, groupPlace, rolloutsOf, sortLink } from "./place.js";
import { metadataKeys } from "./session-list.js";

const PAGE = 50;
const KEYS = { weight_version: "Version", time: "Time", group: "Group" };
const nameOf = (by) => KEYS[by] ?? by;

export const figuresView = (first) =>
  filtered(first, async (place) => {
    const [filters, by] = [filtersOf(place), place.get("by") ?? "weight_version"];
    const [total, found, newest] = await Promise.all([totalOf(filters), rowsBy(by, filters), get("sessions", { ...filters, limit: PAGE })]);
    const keys = new Set([...Object.keys(KEYS), ...metadataKeys(newest).map((key) => `metadata.${key}`), by]);
    const choices = [...keys].map((key) => chip(changed(place, { by: key }), recorded(nameOf(key)), key === by));
    return [
      totals(total, filters),
      card(
        "figures",
        "Figures",
        el("div.chips", el("span.label", "By"), choices),
        total?.rollouts ? [["weight_version", "time"].includes(by) && charts(found), figureTable(found, place)] : empty("No sessions found."),
      ),
    ];
  });

function figureTable({ by, rows, more }, place) {
  const [sort, start] = [place.get("sort") ?? "", Math.max(0, Number(place.get("start")) || 0)];
  const shown = sorted(rows, sort).slice(start, start + PAGE);
  const headings = Object.entries(FIGURES).map(([name, { label }]) => sortLink(place, sort, name, label));
  const cells = (row) => [keyCell(by, row), ...Object.values(FIGURES).map((which) => linked(which, row, row.filters))];
  return [
    table([recorded(nameOf(by)), ...headings], shown.map(cells)),
    pager(start, PAGE, rows.length, "Rows", (at) => (location.hash = changed(place, { start: at }))),
    more && el("p.note", `Only the first ${count(rows.length)} rows are read and sorted. Filter to see others.`),
  ];
}

function sorted(rows, sort) {
  const name = sort.replace(/^-/, "");
  if (!Object.hasOwn(FIGURES, name)) return rows;
  const [{ value }, sign] = [FIGURES[name], sort === name ? 1 : -1];
  return rows.toSorted((one, other) => (value(one) == null) - (value(other) == null) || sign * (value(one) - value(other)));
}

function keyCell(by, row) {
  if (!row.filters) return el("span.note", "none");
  if (by === "group") return [link(groupPlace(row.key), recorded(row.key)), " ", row.equal_reward_groups > 0 && badge("all equal", "warn")];
  return link(rolloutsOf(row.filters), recorded(by === "time" ? moment(row.key) : row.filters[by]));
}
