// Picks the view that the address names.

import { hasKey, keepKey } from "./api.js";
import { card, el, failure, fill } from "./dom.js";
import { figuresView } from "./figures-view.js";
import { groupView } from "./group.js";
import { overview } from "./overview.js";
import { sessionView } from "./session.js";
import { sessionList } from "./session-list.js";

const main = document.querySelector("main");
const VIEWS = { overview, sessions: sessionList, figures: figuresView, group: groupView, session: sessionView };

function route() {
  const place = new URLSearchParams(location.hash.slice(1));
  const name = place.has("session") ? "session" : Object.hasOwn(VIEWS, place.get("view")) ? place.get("view") : "overview";
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.dataset.views.split(" ").includes(name) ? "page" : null;
  // A view is empty until its data arrives, so the page is kept tall enough for Back to return to the same row.
  const top = history.state?.top ?? 0;
  main.style.minHeight = top ? `${top + innerHeight}px` : "";
  fill(main, VIEWS[name](place));
  scrollTo(0, top);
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

history.scrollRestoration = "manual";
addEventListener("click", () => history.replaceState({ top: scrollY }, ""), { capture: true });
addEventListener("hashchange", route);
addEventListener("unauthorized", askForKey);
route();
