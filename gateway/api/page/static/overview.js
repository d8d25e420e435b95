// The gateway now: its gate, workers, loops and prefix breaks.

import { get, getHealth, getText } from "./api.js";
import { badge, card, el, empty, failure, fill, meter, stat, table } from "./dom.js";
import { count, duration, percent, plural, ratio } from "./format.js";
import { Metrics } from "./metrics.js";
import { sessionTable } from "./session-list.js";
import { stallList } from "./stalls.js";

const REFRESH_MS = 2000;
const PATIENCE_MS = 5000;

export function overview() {
  const [alarm, figures, stalls, newest] = [el("div.alarm"), el("div.stack"), el("div"), el("div")];
  const view = el("div.stack", alarm, figures, card("stalls", "Stalls", stalls), card("", "Newest sessions", newest));
  const drawStalls = stallList(stalls);

  /** Each part has a loop of its own: when one process is stuck, the others still answer. */
  async function keepFresh(update) {
    const fault = alarm.appendChild(el("div"));
    do {
      if (!document.hidden) {
        const late = new Error("The gateway is slow to answer, so some figures are old.");
        const timer = setTimeout(() => fill(fault, failure(late)), PATIENCE_MS);
        fill(fault, await update().then(() => null, failure));
        clearTimeout(timer);
      }
      await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
    } while (view.isConnected);
  }

  keepFresh(async () => {
    const [health, workers, text] = await Promise.all([getHealth(), get("admin/workers"), getText("metrics")]);
    const metrics = new Metrics(text);
    fill(
      figures,
      health.fault && failure(new Error(`The gateway is failing: ${health.fault}.`)),
      metrics.sum("pane_unscraped_processes") > 0 && failure(new Error("A process did not answer, so its counts are missing.")),
      headline(health, metrics),
      card("workers", "Workers", workerTable(workers)),
      el("div.halves", card("lag", "Loop lag", lagTable(metrics)), card("kinds", "Prefix breaks", breakTable(metrics))),
    );
  });
  keepFresh(async () => drawStalls(await get("admin/stalls")));
  keepFresh(async () => fill(newest, sessionTable((await get("ui/api/sessions", { limit: 8 })).sessions)));
  return view;
}

function headline(health, metrics) {
  const [tokens, packed] = [metrics.sum("pane_tokens_total"), metrics.sum("pane_packed_tokens_total")];
  const gate = health.paused ? `Paused ${duration(health.paused_s)}` : "Open";
  const tone = health.pause_alarm ? "bad" : health.paused ? "warn" : "good";
  const hits = metrics.sum("pane_cached_tokens_total");
  const cached = hits ? percent(hits, metrics.sum("pane_tokens_total", { kind: "prompt" })) : "–";
  return el(
    "div.stats",
    stat("Gate", gate, `${count(health.held_requests)} held, ${count(metrics.sum("pane_requests_in_flight"))} running`, tone),
    stat("Weight version", String(health.weight_version), "the latest given to a worker"),
    stat("Turns", count(metrics.sum("pane_turns_total")), `${count(metrics.sum("pane_untrainable_turns_total"))} untrainable`),
    stat("Packing ratio", ratio(tokens, packed), `${count(tokens)} tokens in ${count(packed)}`),
    stat("Prefix cache", cached, hits ? "of prompt tokens" : "no worker has reported a hit"),
  );
}

function stateOf(worker) {
  if (!worker.healthy) return badge("unhealthy", "bad");
  if (worker.drained) return badge("drained", "warn");
  if (!worker.in_service) return badge("out of service", "bad");
  return worker.paused ? badge("paused", "warn") : badge("serving", "good");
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
      [stateOf(worker), el("div.note", worker.fault)],
      load,
      worker.weight_version,
      worker.open_sessions,
      worker.active_requests,
      worker.queued_requests,
      worker.exact_tokens ? "yes" : ["no", el("div.note", worker.exact_tokens_fault)],
    ];
  });
  return table(["Worker", "State", "KV load", "Version", "Sessions", "Running", "Queued", "Exact tokens"], rows);
}

function lagTable(metrics) {
  const rows = metrics.all("pane_event_loop_overdue_seconds").map(({ labels, value }) => [
    labels.process,
    duration(value),
    ...[0.5, 0.99].map((share) => {
      const edge = metrics.quantile("pane_event_loop_lag_seconds", labels, share);
      return Number.isFinite(edge) ? `≤ ${duration(edge)}` : "off the scale";
    }),
    count(metrics.sum("pane_stalls_total", labels)),
  ]);
  return table(["Process", "Now", "Median", "99th percentile", "Stalls"], rows);
}

function breakTable(metrics) {
  const kinds = metrics.all("pane_prefix_breaks_total").filter(({ value }) => value);
  if (!kinds.length) return empty("None since the recorder started.");
  const total = metrics.sum("pane_prefix_breaks_total");
  kinds.sort((one, other) => other.value - one.value);
  const rows = kinds.map(({ labels, value }) => [labels.kind, meter(value / total, "warn"), plural(value, "turn")]);
  return table(["Kind", "Share", "Count"], rows);
}
