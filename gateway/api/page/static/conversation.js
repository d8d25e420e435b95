// The conversation that leads to a turn, a few turns at a time.

import { get } from "./api.js";
import { button, el, loader, pager } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { flagsOf } from "./tree.js";

const TURNS = 10;
const MESSAGES = 40; // of one turn, until more are asked for
const STEP_CHARS = 50_000;

export function conversationTab(session, turn, turns) {
  const view = el("div.conversation");
  const fetchTurns = (query) => get("ui/api/conversation", { session, trace: turn.trace_id, ...query });
  const show = loader(view, async (start) => {
    const page = await fetchTurns({ start, limit: TURNS, max_chars: 1200 });
    return [
      pager(start, TURNS, page.total, "Steps", show),
      page.turns.map((exchange, index) => {
        const longer = async (max_chars) => (await fetchTurns({ start: start + index, limit: 1, max_chars })).turns[0];
        return exchangeView(turns.get(exchange.trace_id), exchange, longer);
      }),
    ];
  });
  let depth = 0;
  for (let step = turn; step.parent_id; step = turns.get(step.parent_id)) depth++;
  show(depth - (depth % TURNS));
  return view;
}

function exchangeView(turn, exchange, longer) {
  const all = ({ messages, reply }) => [...messages, reply];
  const facts = [turn.worker_id, turn.weight_version != null && `version ${turn.weight_version}`, duration(turn.latency_ms / 1000)];
  const messageView = (message, at) =>
    el(
      `div.message.${message === exchange.reply ? "reply" : ""}`,
      el("span.role.clipped", message.role),
      el("div", message.parts.map((part, index) => partView(part, async (chars) => all(await longer(chars))[at].parts[index]))),
    );
  const from = (start) => {
    const left = exchange.messages.length - start - MESSAGES;
    const more = button(`Show more (${plural(left, "message")} left)`, () => more.replaceWith(...from(start + MESSAGES)));
    const shown = exchange.messages.slice(start, start + MESSAGES).map((message, at) => messageView(message, start + at));
    return left > 0 ? [...shown, more] : shown;
  };
  return el(
    "article",
    el("h3", `Turn ${turn.number}`, flagsOf(turn), el("span.note", facts.filter(Boolean).join(" · "))),
    from(0),
    exchange.reply.parts.length > 0 && messageView(exchange.reply, exchange.messages.length),
    turn.problems.map((problem) => el("p.failure", problem)),
    turn.notes.map((note) => el("p.note", `Note: ${note}`)),
  );
}

function partView(first, longer) {
  const view = el(`div.part.${first.kind}`);
  const show = loader(view, async (chars) => {
    const part = chars ? await longer(chars) : first;
    const shown = [...part.text].length; // in code points, as the gateway counts
    return [
      part.kind === "image" && "Image ",
      part.name && el("b", `${part.name} `),
      part.text,
      shown < part.chars && button(`Show more (${count(part.chars - shown)} characters left)`, () => show(shown + STEP_CHARS)),
    ];
  });
  show();
  return view;
}
