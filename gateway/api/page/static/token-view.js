// Tokens on the screen.

import { get } from "./api.js";
import { el } from "./dom.js";

/** A turn's tokens as `{runs, fault}`. A run is a list of `[ids, text]`, since a character may take several tokens. */
export async function spell(session, turn, query) {
  const workers = await get("ui/api/live_workers", { session: session.session_id, model: turn.model });
  return get("ui/api/token_text", { session: session.session_id, trace: turn.trace_id, workers: workers.join(" "), ...query });
}

/** Its text with line ends made visible, or its id if it has no text. `describe` is given each token's position. */
export function pieceView([ids, text], position, tone, describe, style = {}) {
  const title = ids.map((id, at) => `id ${id}, ${describe(position + at)}`).join("\n");
  return el(`span.token.${tone}.${text ? "" : "id"}`, { title, style }, text ? text.replaceAll("\n", "↵\n") : ids.join(" "));
}

/** The position of each piece's first token. */
export function positionsOf(pieces, first) {
  let next = first;
  return pieces.map(([ids]) => (next += ids.length) - ids.length);
}

export const unspelt = (fault) => fault && el("p.note", `Ids stand in for text that no worker could give (${fault}).`);
