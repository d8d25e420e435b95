// The page's address. A filter has the same name there as in GET /sessions and GET /stats.

import { link } from "./dom.js";

const OF_THE_VIEW = new Set(["view", "by", "sort", "after", "start", "column"]);

export const filtersOf = (place) => Object.fromEntries([...place].filter(([name]) => !OF_THE_VIEW.has(name)));

/** `place` with these changes, back on its first page. A change to "" or null removes the name, and a list repeats it. */
export function changed(place, changes) {
  const next = new URLSearchParams(place);
  for (const [name, value] of Object.entries({ after: null, start: null, ...changes })) {
    next.delete(name);
    for (const each of [value].flat()) if (each != null && each !== "") next.append(name, each);
  }
  return next;
}

/** The address of the list of rollouts that pass both `filters` and `more`. */
export function rolloutsOf(filters, more = {}) {
  const has = new Set([filters.has, more.has].flatMap((names) => names?.split(",") ?? []));
  return { view: "sessions", ...filters, ...more, ...(has.size && { has: [...has].join(",") }) };
}

export const groupPlace = (group) => ({ view: "group", group });

/** A column's heading, as a link that sorts by it, or turns the order around if it already does. */
export function sortLink(place, sort, name, label) {
  const arrow = { [name]: " ↑", [`-${name}`]: " ↓" }[sort];
  return link(changed(place, { sort: sort === `-${name}` ? name : `-${name}` }), label, arrow);
}
