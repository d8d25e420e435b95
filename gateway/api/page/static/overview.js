// The run so far, and the gateway now: its gate, workers, loops and prefix breaks.

import { get, getHealth, getText } from "./api.js";
import { charts } from "./charts.js";
import { badge, card, chip, el, empty, failure, link, meter, redraw, stat, table } from "./dom.js";
import { rowsBy, totalOf, totals } from "./figures.js";
import { count, duration, exact, percent, plural } from "./format.js";
import { Metrics } from "./metrics.js";
import { rolloutsOf } from "./place.js";
import { sessionTable } from "./session-list.js";
import { stallList } from "./stalls.js";

const REFRESH_MS = 2000;
const PATIENCE_MS = 5000;
// The figures of a large store are dear, so a loop rests this many times as long as it worked.
const REST_FACTOR = 10;
const LONGEST_REST_MS = 30000;

export function overview(place) {
  const [alarm, now, run, fleet] = [el("div.alarm"), el("div.stack"), el("div.stack"), el("div.stack")];
  const [stalls, newest] = [el("div"), el("div")];
  const view = el("div.stack", alarm, now, run, fleet, card("stalls", "Stalls", stalls), card("newest", "Newest sessions", newest));

  /** Each part has a loop of its own: when one process is stuck, the others still answer. */
  async function keepFresh(update, restFactor = 0) {
    const fault = alarm.appendChild(el("div"));
    do {
      const started = performance.now();
      if (!document.hidden) {
        const late = new Error("The gateway is slow to answer, so some figures are old.");
        const timer = setTimeout(() => redraw(fault, failure(late)), PATIENCE_MS);
        redraw(fault, await update().then(() => null, failure));
        clearTimeout(timer);
      }
      const rest = Math.min(LONGEST_REST_MS, restFactor * (performance.now() - started));
      await new Promise((resolve) => setTimeout(resolve, Math.max(REFRESH_MS, rest)));
    } while (view.isConnected);
  }

  keepFresh(async () => {
    const [health, workers, text] = await Promise.all([getHealth(), get("admin/workers"), getText("metrics")]);
    const metrics = new Metrics(text);
    redraw(
      now,
      headline(health, workers, metrics),
      health.fault && failure(new Error(`The gateway is failing: ${health.fault}.`)),
      metrics.sum("pane_unscraped_processes") > 0 && failure(new Error("A process did not answer, so its counts are missing.")),
    );
    redraw(
      fleet,
      card("workers", "Workers", workerTable(workers)),
      el("div.halves", card("lag", "Loop lag", lagTable(metrics)), card("kinds", "Kinds of prefix break", breakTable(metrics))),
    );
  });
  keepFresh(async () => redraw(run, await runSoFar(place.get("by"))), REST_FACTOR);
  keepFresh(async () => redraw(stalls, stallList(await get("admin/stalls"))));
  keepFresh(async () => redraw(newest, sessionTable(await get("sessions", { limit: 8 }))));
  return view;
}

async function runSoFar(chosen) {
  let [total, found] = await Promise.all([totalOf({}), rowsBy(chosen === "time" ? chosen : "weight_version", {})]);
  // One version makes no curve.
  if (!chosen && found.rows.filter((row) => row.filters).length < 2) found = await rowsBy("time", {});
  const choices = Object.entries({ weight_version: "Version", time: "Time" }).map(([by, name]) => chip({ by }, name, by === found.by));
  const asTable = link({ view: "figures", by: found.by }, "Filter, or read as a table");
  return [totals(total, {}), card("run", "The run", el("div.chips", el("span.label", "By"), choices, asTable), charts(found))];
}

function headline(health, workers, metrics) {
  const hits = metrics.sum("pane_cached_tokens_total");
  const cached = hits ? percent(hits, metrics.sum("pane_tokens_total", { kind: "prompt" })) : "–";
  const version = exact(health.weight_version);
  return el(
    "div.stats",
    stat("Gate", ...gateOf(health, workers)),
    stat("Requests", `${count(metrics.sum("pane_requests_in_flight"))} running`, `${count(health.held_requests)} held`),
    stat("Weight version", link(rolloutsOf({ weight_version: version }), version), "the latest given to a worker"),
    stat("Prefix cache", cached, hits ? "of prompt tokens" : "no worker has reported a hit"),
  );
}

/** Whether a request would be served now, as `[headline, note, tone]`. */
function gateOf(health, workers) {
  const wanted = workers.filter((worker) => !worker.drained);
  const serving = wanted.filter((worker) => worker.in_service && !worker.paused);
  const paused = wanted.filter((worker) => worker.paused);
  const modes = [...new Set(paused.map((worker) => worker.pause_mode))].join(" and ");
  const note = [
    `${serving.length} of ${plural(workers.length, "worker")} serving`,
    paused.length && `${paused.length} paused in ${modes} mode`,
    health.paused && !paused.length && wanted.length && "a model is paused",
    workers.length > wanted.length && `${workers.length - wanted.length} drained`,
  ].filter(Boolean).join(", ");
  const pauseTone = health.pause_alarm ? "bad" : "warn";
  if (health.fault) return ["Failing", note, "bad"];
  if (serving.length) return ["Open", note, health.paused ? pauseTone : serving.length < wanted.length ? "warn" : "good"];
  if (paused.some((worker) => worker.in_service)) return [`Paused ${duration(health.paused_s)}`, note, pauseTone];
  return ["No worker can serve", note, "bad"];
}

function stateOf(worker) {
  // A worker is drained so that it can be shut down, and its silence is then no fault.
  if (worker.drained) return [badge("drained"), el("div.note", worker.healthy ? "still up" : "shut down")];
  const adapters = Object.entries(worker.adapters).filter(([, adapter]) => adapter.paused);
  const notes = [worker.paused && `${worker.pause_mode} mode`, ...adapters.map(([name]) => `${name} is paused`), worker.fault, worker.unannounced];
  const [state, tone] = !worker.healthy ? ["unhealthy", "bad"]
    : !worker.in_service ? ["out of service", "bad"]
    : worker.paused ? ["paused", "warn"]
    : ["serving", "good"];
  return [badge(state, tone), notes.filter(Boolean).map((note) => el("div.note", note))];
}

function workerTable(workers) {
  if (!workers.length) return empty("No workers. Add one with POST /admin/workers.");
  const rows = workers.map((worker) => {
    const [used, capacity] = [worker.context_tokens, worker.kv_capacity_tokens];
    const load = capacity
      ? [meter(used / capacity, used > 0.9 * capacity ? "bad" : ""), el("div.note", `${count(used)} of ${count(capacity)} tokens`)]
      : el("div.note", `${count(used)} tokens, capacity unknown`);
    return [
      [el("code", worker.worker_id), el("div.note", worker.url)],
      stateOf(worker),
      load,
      exact(worker.weight_version),
      worker.open_sessions,
      worker.active_requests,
      worker.queued_requests,
      worker.exact_tokens ? "yes" : ["no", el("div.note", worker.exact_tokens_fault)],
    ];
  });
  return table(["Worker", "State", "KV load", "Version", "Sessions", "Running", "Queued", "Exact tokens"], rows, workers.map((worker) => worker.worker_id));
}

function lagTable(metrics) {
  const rows = metrics.by("pane_event_loop_overdue_seconds", "process", {}, Math.max).map(([process, value]) => [
    process,
    duration(value),
    ...[0.5, 0.99].map((share) => {
      const edge = metrics.quantile("pane_event_loop_lag_seconds", { process }, share);
      return Number.isFinite(edge) ? `≤ ${duration(edge)}` : "off the scale";
    }),
    count(metrics.sum("pane_stalls_total", { process })),
  ]);
  return table(["Process", "Now", "Median", "99th percentile", "Stalls"], rows);
}

function breakTable(metrics) {
  const kinds = metrics.by("pane_prefix_breaks_total", "kind").filter(([, value]) => value);
  if (!kinds.length) return empty("None since the recorder started.");
  const total = metrics.sum("pane_prefix_breaks_total");
  kinds.sort((one, other) => other[1] - one[1]);
  const rows = kinds.map(([kind, value]) => [kind, meter(value / total, "warn"), plural(value, "turn")]);
  return table(["Kind", "Share", "Count"], rows);
}
