// What a session was opened with, and the sessions that it is related to.

import { getPage } from "./api.js";
import { el, failure, link, recorded } from "./dom.js";
import { count, exact, plural, reward } from "./format.js";

const FORKS_SHOWN = 12;

export async function sessionFacts(session) {
  const facts = [
    ["Metadata", pairs(session.metadata)],
    ["Pins", pairs(session.sampling_params)],
    ["Limits", pairs(session.limits)],
    ["Ended by", session.ended_by],
    ["Policy", session.policy.join(", ")],
    ["Records", session.record?.join(", ")],
    ["Training", !session.train && "None of its turns is trained, since it was opened with train: false."],
    ["Fork of", session.replay && source(session.replay)],
    ["Forks", await forks(session.session_id).catch((error) => [failure(error)])],
  ].filter(([, content]) => content?.length);
  return facts.length > 0 && el("dl.card.facts", facts.map(([name, content]) => [el("dt.label", name), el("dd", content)]));
}

const pairs = (values) => Object.entries(values).map(([name, value]) => el("span.pair", el("span.note", recorded(name), ": "), recorded(exact(value))));

function source({ session_id, turns, replayed, difference_count, differences }) {
  const [first] = differences;
  const side = (heading, text) => el("div", el("p.note", heading), el("pre", text));
  return [
    link({ session: session_id }, recorded(session_id)),
    el("span.note", `${count(replayed)} of ${plural(turns, "call")} replayed, ${plural(difference_count, "difference")}`),
    first &&
      el(
        "details",
        el("summary", `The first difference, after ${plural(first.turn, "call")} (${first.outcome})`),
        el("div.halves", side(link({ session: session_id, turn: first.trace_id }, "Recorded"), first.recorded), side("Received", first.received)),
      ),
  ];
}

async function forks(sessionId) {
  const { items, next } = await getPage("sessions", { replay_of: sessionId, limit: FORKS_SHOWN });
  const links = items.map((fork) =>
    el("span.pair", link({ session: fork.session_id }, recorded(fork.session_id)), fork.reward != null && el("span.note", ` reward ${reward(fork.reward)}`)),
  );
  return next ? [...links, link({ view: "sessions", replay_of: sessionId }, "All forks")] : links;
}
