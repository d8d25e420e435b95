// Model calls over time, a lane for each agent. What no call covers is the environment's.

import { el, legendEntry } from "./dom.js";
import { duration, percent } from "./format.js";

export function timeline(turns, timing, choose) {
  const [start, end] = timing.span;
  const share = (seconds) => `${(100 * seconds) / (end - start || 1)}%`;
  const lanes = [...Map.groupBy(turns.values(), (turn) => turn.agent)].map(([agent, own]) => {
    const calls = own.map((turn) =>
      el(
        "i.call",
        {
          turn,
          title: `Turn ${turn.number}: ${duration(turn.latency_ms / 1000)}`,
          onclick: () => choose(turn),
          style: { left: share(turn.timestamp - start), width: share(turn.latency_ms / 1000) },
        },
        turn.held_ms > 0 && el("i.held", { style: { width: percent(turn.held_ms, turn.latency_ms) } }),
      ),
    );
    return [el("span.note.clipped", agent), el("div.lane", calls)];
  });
  const parts = ["model", "held", "environment"].map((part) => {
    const seconds = timing[`${part}_s`];
    return legendEntry(part, `${part} ${duration(seconds)} (${percent(seconds, end - start)})`);
  });
  return [el("div.legend", parts), el("div.lanes", lanes)];
}
