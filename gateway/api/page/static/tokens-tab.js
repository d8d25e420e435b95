// A turn's tokens, one window at a time, coloured by mask and logprob.

import { get, spell } from "./api.js";
import { el, empty, legendEntry, loader, pager } from "./dom.js";
import { count } from "./format.js";
import { tokenView, unspelt } from "./token-view.js";

const WINDOW = 1000;
const DARKEST_LOGPROB = -5;

export function tokensTab(session, turn, turns) {
  const total = turn.prompt_tokens + turn.completion_tokens;
  if (!total) return empty("This turn has no tokens.");
  const view = el("div", empty("Loading…"));
  const show = loader(view, async (start) => {
    const { ids, logprobs, spans } = await get("ui/api/tokens", { session, trace: turn.trace_id, start, limit: WINDOW });
    const { texts, fault } = await spell(session, turn.trace_id, ids);
    const near = spans.filter((span) => span.end > start && span.start < start + WINDOW);
    const tokens = ids.map((id, index) => {
      const [position, logprob] = [start + index, logprobs[index]];
      const span = near.find((span) => span.start <= position && position < span.end);
      if (!span) return tokenView(id, texts[id], "masked", `position ${position}`);
      const title = `position ${position}, logprob ${logprob?.toFixed(4) ?? "missing"}, turn ${turns.get(span.trace_id).number}`;
      const surprise = Math.min(1, logprob / DARKEST_LOGPROB);
      return tokenView(id, texts[id], span.trained ? "trained" : "dropped", title, { "--surprise": surprise });
    });
    const legend = [
      legendEntry("masked", "masked"),
      legendEntry("scale", `trained, logprob 0 to ${DARKEST_LOGPROB}`),
      legendEntry("dropped", "sampled, left out"),
    ];
    return [
      pager(start, WINDOW, total, "Tokens", show),
      strip(spans, start, total, show),
      el("div.legend", legend),
      unspelt(fault),
      el("div.tokens", tokens),
    ];
  });
  show(total <= WINDOW ? 0 : Math.min(turn.prompt_tokens, total - WINDOW));
  return view;
}

/** The whole sequence in one strip. A click moves the window. */
function strip(spans, start, total, show) {
  const place = (from, to) => ({ style: { left: `${(100 * from) / total}%`, width: `${(100 * (to - from)) / total}%` } });
  const onclick = ({ clientX, currentTarget }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    show(Math.max(0, Math.min(total - WINDOW, Math.round((total * (clientX - left)) / width - WINDOW / 2))));
  };
  return el(
    "div.strip",
    { onclick, title: `All ${count(total)} tokens` },
    spans.map((span) => el(span.trained ? "i.model" : "i.dropped", place(span.start, span.end))),
    total > WINDOW && el("i.window", place(start, Math.min(total, start + WINDOW))),
  );
}
