// One token on the screen.

import { el } from "./dom.js";

/** Its text with line ends made visible, or its id if it has no text of its own, like half of a character. */
export function tokenView(id, text, tone, title, style = {}) {
  const spelt = text && !text.includes("\ufffd");
  const look = `span.token.${tone}.${spelt ? "" : "id"}`;
  return el(look, { title: `id ${id}, ${title}`, style }, spelt ? text.replaceAll("\n", "↵\n") : String(id));
}

export const unspelt = (fault) => fault && el("p.note", `Ids stand in for text that no worker could give (${fault}).`);
