// The stall history, each stall opening to its stacks.

import { badge, el, empty } from "./dom.js";
import { duration, moment } from "./format.js";

export const stallList = (stalls) => (stalls.length ? el("div.tall", stalls.map(entry)) : empty("No loop has stalled."));

function entry(stall) {
  const times = { "on a core": stall.cpu_s, "collecting garbage": stall.gc_s, "waiting for a core": stall.cpu_wait_s };
  const facts = [
    ...Object.entries(times).flatMap(([what, seconds]) => (seconds == null ? [] : `${duration(seconds)} ${what}`)),
    ...Object.entries(stall.load).map(([name, value]) => `${name} ${value}`),
    stall.stacks_from && `stacks from ${stall.stacks_from}`,
    stall.stacks_note,
  ];
  const details = el(
    "details",
    el(
      "summary",
      el("b", `${stall.process} stalled for ${duration(stall.lag_s)}`),
      badge(stall.kind, "warn"),
      badge(stall.outcome, stall.outcome === "recovered" ? "" : "bad"),
      el("span.note", moment(stall.time)),
    ),
    el("p.note", facts.filter(Boolean).join(" · ")),
    stall.stacks && el("pre", stall.stacks),
  );
  details.dataset.key = `${stall.pid}-${stall.time}`;
  return details;
}
