// A turn's tokens, one window at a time, coloured by mask and logprob.

import { get } from "./api.js";
import { el, empty, fill, legendEntry, pager } from "./dom.js";
import { count } from "./format.js";
import { paging } from "./paging.js";
import { pieceView, positionsOf, spell, unspelt } from "./token-view.js";

const WINDOW = 1000;
const DARKEST_LOGPROB = -5;

export function tokensTab(view, { session, turn, turns }) {
  const total = turn.prompt_tokens + turn.completion_tokens;
  if (!total) return fill(view, empty("This turn has no tokens."));
  const show = paging(view, "the tokens' text from a worker", async (start) => {
    const [{ logprobs, spans }, { runs, fault }] = await Promise.all([
      get("ui/api/tokens", { session: session.session_id, trace: turn.trace_id, start, limit: WINDOW }),
      spell(session, turn, { start, limit: WINDOW }),
    ]);
    const near = spans.filter((span) => span.end > start && span.start < start + WINDOW);

    /** What is known of a token that is part of a reply. */
    function replyAt(position) {
      const span = near.find((span) => span.start <= position && position < span.end);
      if (!span) return null;
      const { number, forced, version_spans, weight_version, final_version } = turns.get(span.trace_id);
      const covers = (from, to) => from <= position - span.start && position - span.start < to;
      const whole = final_version == null ? weight_version : `${weight_version} to ${final_version}`;
      const version = version_spans.find(({ start, end }) => covers(start, end))?.version ?? whole;
      const isForced = forced.some((range) => covers(...range));
      return { number, version, isForced, trained: span.trained, logprob: logprobs[position - start] };
    }

    function describe(position) {
      const reply = replyAt(position);
      if (!reply) return `position ${position}`;
      const origin = reply.isForced ? "forced by the engine" : `logprob ${reply.logprob?.toFixed(4) ?? "missing"}`;
      return `position ${position}, ${origin}, turn ${reply.number}, version ${reply.version ?? "unknown"}`;
    }

    const positions = positionsOf(runs[0], start);
    const tokens = runs[0].map((piece, index) => {
      const sampled = piece[0].map((_, at) => replyAt(positions[index] + at)).filter((reply) => reply && !reply.isForced);
      if (!sampled.length) return pieceView(piece, positions[index], "masked", describe);
      const surprise = Math.min(1, Math.min(...sampled.map((reply) => reply.logprob)) / DARKEST_LOGPROB);
      return pieceView(piece, positions[index], sampled[0].trained ? "trained" : "dropped", describe, { "--surprise": surprise });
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
  return show(total <= WINDOW ? 0 : Math.min(turn.prompt_tokens, total - WINDOW));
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
