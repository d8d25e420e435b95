// The stall history, each stall opening to its stacks.

import { badge, el, empty, fill } from "./dom.js";
import { duration, moment } from "./format.js";

/** Returns the function that draws into `target`. It leaves open what the reader has opened. */
export function stallList(target) {
  let drawn;
  return (stalls) => {
    const text = JSON.stringify(stalls);
    if (text === drawn) return;
    drawn = text;
    const opened = new Set([...target.querySelectorAll("details[open]")].map((details) => details.id));
    fill(target, stalls.length ? el("div.tall", stalls.map((stall) => entry(stall, opened))) : empty("No loop has stalled."));
  };
}

function entry(stall, opened) {
  const id = `stall-${stall.pid}-${stall.time}`;
  const times = { "on a core": stall.cpu_s, "collecting garbage": stall.gc_s, "waiting for a core": stall.cpu_wait_s };
  const facts = [
    ...Object.entries(times).flatMap(([what, seconds]) => (seconds == null ? [] : `${duration(seconds)} ${what}`)),
    ...Object.entries(stall.load).map(([name, value]) => `${name} ${value}`),
    stall.stacks_from && `stacks from ${stall.stacks_from}`,
    stall.stacks_note,
  ];
  return el(
    "details",
    { id, open: opened.has(id) },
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
}
