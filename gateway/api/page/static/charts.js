// Charts of a run over weight versions or time. Each point is a link to its rollouts.

import { el, empty, fill } from "./dom.js";
import { FIGURES } from "./figures.js";
import { count, moment, plural } from "./format.js";
import { rolloutsOf } from "./place.js";

const CHARTED = ["reward", "length", "untrainable", "breaks", "gap", "rollouts"];
const MOST_DOTS = 60;
const MOST_POINTS = 1000;

export function charts({ by, rows, more }) {
  const known = rows.filter((row) => row.filters);
  if (!known.length) return empty(by === "time" ? "No rollouts yet." : "No rollout has a turn yet.");
  const shown = known.slice(-MOST_POINTS);
  const axis = by === "time" ? timeAxis(shown) : { tick: (key) => `v${key}`, name: (key) => `Version ${key}` };
  return [
    el("div.charts", CHARTED.map((name) => chart(name, shown, axis))),
    (more || shown.length < known.length) &&
      el("p.note", `Only ${axis.tick(shown[0].key)} to ${axis.tick(shown.at(-1).key)} are drawn. Filter the figures to see others.`),
  ];
}

function timeAxis(rows) {
  const span = rows.at(-1).key - rows[0].key;
  const [from, to] = span > 86400 ? [5, 16] : [11, span > 3600 ? 16 : 19];
  return { endsOnly: true, tick: (key) => moment(key).slice(from, to), name: (key) => moment(key).slice(5) };
}

function chart(name, rows, axis) {
  const { label, value, text, rollouts } = FIGURES[name];
  const points = rows.filter((row) => value(row) != null);
  const frame = (...body) => el(`figure.chart.of-${name}`, el("figcaption", label, name === "reward" && el("span.note", " ± spread")), body);
  if (!points.length) return frame(empty(name === "gap" ? "No logprob check has run." : "Nothing to draw yet."));

  const spread = (row) => (name === "reward" ? (row.reward_std ?? 0) : 0);
  const [low, high] = [(row) => value(row) - spread(row), (row) => value(row) + spread(row)];
  const lowest = name === "reward" ? Math.min(...points.map(low)) : 0;
  const ticks = roundTicks(lowest, Math.max(...points.map(high)), text === count ? 1 : 0);
  // Both give percentages of the plot, so that a chart fits any width without being drawn again.
  const x = (key) => (rows.length === 1 ? 50 : 3 + (94 * (key - rows[0].key)) / (rows.at(-1).key - rows[0].key));
  const y = (number) => (100 * (ticks.at(-1) - number)) / (ticks.at(-1) - ticks[0]);
  const trace = (some, height) => some.map((row) => `${x(row.key)},${y(height(row))}`).join(" ");

  const point = (row, index) => {
    const between = (other, edge) => (other ? (x(other.key) + x(row.key)) / 2 : edge);
    const [left, right] = [between(points[index - 1], 0), between(points[index + 1], 100)];
    const reading = `${axis.name(row.key)}: ${text(value(row))}${name === "rollouts" ? "" : `, ${plural(row.rollouts, "rollout")}`}`;
    // The table of figures has the same links, so the keyboard need not stop at each point.
    return shape(
      "a",
      { class: "point", href: `#${new URLSearchParams(rolloutsOf(row.filters, rollouts))}`, tabindex: -1, "aria-label": reading },
      shape("rect", { x: `${left}%`, width: `${right - left}%`, height: "100%" }),
      shape("circle", { cx: `${x(row.key)}%`, cy: `${y(value(row))}%`, r: 3 }),
      shape("text", { x: "100%", y: -9, "text-anchor": "end" }, reading),
    );
  };
  const stride = Math.ceil((rows.at(-1).key - rows[0].key + 1) / 7);
  const across = axis.endsOnly ? [...new Set([rows[0], rows.at(-1)])] : rows.filter((row) => (row.key - rows[0].key) % stride === 0);
  const anchor = (row) => (!axis.endsOnly || rows.length === 1 ? "middle" : row === rows[0] ? "start" : "end");
  return frame(
    shape(
      "svg",
      { class: points.length > MOST_DOTS ? "plot dense" : "plot" },
      ticks.map((tick) => [
        shape("line", { x2: "100%", y1: `${y(tick)}%`, y2: `${y(tick)}%` }),
        shape("text", { x: -8, y: `${y(tick)}%`, dy: 4, "text-anchor": "end" }, Math.abs(tick) < 1e4 ? text(tick) : short(tick)),
      ]),
      across.map((row) => shape("text", { x: `${x(row.key)}%`, y: "100%", dy: 17, "text-anchor": anchor(row) }, axis.tick(row.key))),
      shape(
        "svg",
        { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
        shape("polygon", { points: `${trace(points, high)} ${trace(points.toReversed(), low)}` }),
        shape("polyline", { points: trace(points, value) }),
      ),
      points.map(point),
    ),
  );
}

const short = (number) => number.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 4 });

/** A few round numbers that span the range: for 0.13 to 0.82 they are 0, 0.5 and 1. */
function roundTicks(low, high, smallestStep) {
  const rough = (high - low > 1e-9 * Math.abs(high) ? high - low : Math.abs(high) || 1) / 4;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(smallestStep, unit * [1, 2, 5, 10].find((times) => times * unit >= rough));
  const first = Math.floor(low / step);
  const steps = Math.max(1, Math.ceil(high / step) - first);
  return Array.from({ length: steps + 1 }, (_, index) => (first + index) * step);
}

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return fill(element, children);
}
