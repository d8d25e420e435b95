// Picks the view that the address names.

import { hasKey, keepKey } from "./api.js";
import { card, el, failure, fill } from "./dom.js";
import { overview } from "./overview.js";
import { sessionView } from "./session.js";
import { sessionList } from "./session-list.js";

const main = document.querySelector("main");

function route() {
  const place = new URLSearchParams(location.hash.slice(1));
  const inSessions = place.has("session") || place.get("view") === "sessions";
  document.querySelectorAll("nav a").forEach((link, index) => {
    link.ariaCurrent = index === Number(inSessions) ? "page" : null;
  });
  if (place.has("session")) fill(main, sessionView(place));
  else fill(main, inSessions ? sessionList(place) : overview());
}

function askForKey() {
  if (main.querySelector(".unlock")) return;
  const input = el("input", { type: "password", required: true, pattern: "[ -~]+", ariaLabel: "Admin key" });
  const onsubmit = (event) => {
    event.preventDefault();
    keepKey(input.value.trim());
    route();
  };
  const advice = el("p.note", "Enter this gateway's PANE_ADMIN_KEY. It is kept until the tab closes.");
  const refusal = hasKey() && failure(new Error("The gateway refused that key."));
  fill(main, card("unlock", "Admin key", advice, refusal, el("form", { onsubmit }, input, el("button", "Open"))));
  input.focus();
}

addEventListener("hashchange", route);
addEventListener("unauthorized", askForKey);
route();
