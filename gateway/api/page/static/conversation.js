// The conversation that leads to a turn, a few turns at a time.

import { get } from "./api.js";
import { button, el, link, loader, pager, recorded } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { imageView } from "./image.js";
import { paging } from "./paging.js";
import { flagsOf } from "./tree.js";

const TURNS = 10;
const MESSAGES = 40; // of one turn, until more are asked for
const STEP_CHARS = 50_000;
const LEFT_OUT = {
  aside: "it is an aside, or its whole session is not trained",
  other_model: "its model is outside the policy",
  untrainable: "it has a problem",
  after_finish: "its reply was not complete when the session finished",
  superseded: "the harness sent the request again, and went on from another reply",
  forced: "the engine forced every token",
  replayed: "it repeats a recorded turn",
  resumed: "another session took its tokens over",
};

export function conversationTab(view, context) {
  const { session, turn, turns } = context;
  const fetchTurns = (query) => get("ui/api/conversation", { session: session.session_id, trace: turn.trace_id, ...query });
  const show = paging(view, "the conversation", async (start) => {
    const page = await fetchTurns({ start, limit: TURNS, max_chars: 1200 });
    return [
      pager(start, TURNS, page.total, "Steps", show),
      page.turns.map((exchange, index) => {
        const longer = async (max_chars) => (await fetchTurns({ start: start + index, limit: 1, max_chars })).turns[0];
        return exchangeView(turns.get(exchange.trace_id), exchange, longer, context);
      }),
    ];
  });
  let depth = 0;
  for (let step = turn; step.parent_id; step = turns.get(step.parent_id)) depth++;
  return show(depth - (depth % TURNS));
}

function versionsOf({ version_spans, weight_version, final_version }) {
  if (version_spans.length > 1) {
    return version_spans.map(({ version, start, end }) => `version ${version} for tokens ${count(start + 1)}–${count(end)}`).join(", ");
  }
  const first = version_spans[0]?.version ?? weight_version;
  if (!version_spans.length && final_version != null) return `versions ${first} to ${final_version}`;
  return first != null && `version ${first}`;
}

function remarksOn(turn, { session, turn: chosen, turns, choose }) {
  const sessionLink = (place) => link(place, recorded(place.session));
  const next = turn === chosen && [...turns.values()].findLast((later) => later.prefix_break?.against === turn.trace_id && later.agent === turn.agent);
  return [
    turn.left_out &&
      el(
        "p.left-out",
        `Left out of samples as ${turn.left_out}: ${LEFT_OUT[turn.left_out]}.`,
        turn.trained_in && [" Its tokens belong to ", sessionLink({ session: turn.trained_in }), "."],
      ),
    turn.problems.map((problem) => el("p.failure", problem)),
    turn.notes.map((note) => el("p.note", `Note: ${note}`)),
    turn.replay_of && session.replay && el("p.note", "Replayed from ", sessionLink({ session: session.replay.session_id, turn: turn.replay_of })),
    next && el("p.note", `The rollout goes on after a prefix break (${next.prefix_break.kind}) in `, button(`Turn ${next.number}`, () => choose(next))),
  ];
}

function exchangeView(turn, exchange, longer, context) {
  const all = ({ messages, reply }) => [...messages, reply];
  const facts = [turn.model, turn.worker_id, versionsOf(turn), duration(turn.latency_ms / 1000)];
  const anyPart = (part, longerPart) => (part.kind === "image" ? imageView(context.session.session_id, part.name) : partView(part, longerPart));
  const messageView = (message, at) =>
    el(
      `div.message.${message === exchange.reply ? "reply" : ""}`,
      el("span.role.clipped", message.role),
      el("div", message.parts.map((part, index) => anyPart(part, async (chars) => all(await longer(chars))[at].parts[index]))),
    );
  const from = (start) => {
    const left = exchange.messages.length - start - MESSAGES;
    const more = button(`Show more (${plural(left, "message")} left)`, () => more.replaceWith(...from(start + MESSAGES)));
    const shown = exchange.messages.slice(start, start + MESSAGES).map((message, at) => messageView(message, start + at));
    return left > 0 ? [...shown, more] : shown;
  };
  const article = el(
    `article.${turn === context.turn ? "chosen" : ""}`,
    el("h3", `Turn ${turn.number}`, flagsOf(turn), el("span.note", facts.filter(Boolean).join(" · "))),
    from(0),
    exchange.reply.parts.length > 0 && messageView(exchange.reply, exchange.messages.length),
    remarksOn(turn, context),
  );
  article.dataset.key = turn.trace_id; // or a redraw would pour another turn's text into this element
  return article;
}

function partView(first, longer) {
  const view = el(`div.part.${first.kind}`);
  const show = loader(view, async (chars) => {
    const part = chars ? await longer(chars) : first;
    const shown = [...part.text].length; // in code points, as the gateway counts
    return [
      part.name && el("b", `${part.name} `),
      part.text,
      shown < part.chars && button(`Show more (${count(part.chars - shown)} characters left)`, () => show(shown + STEP_CHARS)),
    ];
  });
  show();
  return view;
}
