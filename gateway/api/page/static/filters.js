// The form that filters the list and the figures.

import { el, link, loader, recorded, redraw } from "./dom.js";
import { moment } from "./format.js";
import { changed, filtersOf } from "./place.js";

const TYPING_MS = 150;
const STATES = ["open", "finished", "cancelled", "budget_exhausted"];
const HAS = ["untrainable", "breaks", "reward", "turns", "media", "replay", "check"];
const TIMES = ["since", "until"];

/** The form, and under it what `build(place)` gives. A change adds to the browser's history, and keeps the focus. */
export function filtered(place, build) {
  const [chips, results] = [el("div.chips"), el("div.stack", el("p.empty", "Loading…"))];
  const load = loader(results, build);
  let typing;
  let searching = false;

  function show() {
    const active = Object.entries(filtersOf(place));
    const chip = ([name, value]) => {
      const text = TIMES.includes(name) ? moment(Number(value)) : value;
      const remove = link(changed(place, { [name]: null }), recorded(name), ": ", recorded(text), " ×");
      return Object.assign(remove, { className: "chip chosen", title: "Remove this filter" });
    };
    redraw(chips, active.map(chip));
    load(place);
  }

  function set(name, value) {
    place = changed(place, { [name]: value });
    // All the letters of one search are one step back.
    history[searching && name === "search" ? "replaceState" : "pushState"](null, "", `#${place}`);
    searching = name === "search";
    clearTimeout(typing);
    typing = setTimeout(show, searching ? TYPING_MS : 0);
  }

  const field = (label, control) => el("label", el("span.label", label), Object.assign(control, { ariaLabel: label }));
  const input = (label, name, properties) =>
    field(label, el("input", { dir: "auto", value: place.get(name) ?? "", onchange: ({ target }) => set(name, target.value), ...properties }));
  const number = (label, name, step = "any") => input(label, name, { type: "number", step });

  function choice(label, name, values) {
    const chosen = place.get(name) ?? "";
    const options = [...new Set(["", ...values, chosen])].map((value) => el("option", { value, selected: value === chosen }, value || "any"));
    return field(label, el("select", { onchange: ({ target }) => set(name, target.value) }, options));
  }

  function time(label, name) {
    const value = place.has(name) ? moment(Number(place.get(name))).replace(" ", "T") : "";
    const onchange = ({ target }) => set(name, target.value && new Date(target.value).getTime() / 1000);
    return input(label, name, { type: "datetime-local", step: 1, value, onchange });
  }

  function addMetadata({ target }) {
    const [, key, value] = target.value.match(/^([^=]+)=(.+)$/) ?? [];
    target.setCustomValidity(key || !target.value ? "" : "Write it as key=value.");
    if (!target.reportValidity() || !key) return;
    target.value = "";
    set(`metadata.${key}`, value);
  }

  const form = el(
    "section.card.filters",
    el(
      "div.fields",
      input("Search", "search", { type: "search", placeholder: "Part of an id, group or metadata", onchange: null, oninput: ({ target }) => set("search", target.value) }),
      input("Group", "group"),
      input("Metadata", "metadata", { placeholder: "key=value", onchange: addMetadata }),
      choice("State", "state", STATES),
      choice("Has", "has", HAS),
      number("Lowest reward", "min_reward"),
      number("Highest reward", "max_reward"),
      number("Version", "weight_version", 1),
    ),
    el(
      "details",
      el("summary.note", "More filters"),
      el(
        "div.fields",
        input("Model", "model"),
        input("Problem", "problem"),
        input("Note", "note"),
        number("Oldest version", "min_version", 1),
        number("Newest version", "max_version", 1),
        time("Since", "since"),
        time("Until", "until"),
      ),
    ),
    chips,
  );
  show();
  return el("div.stack", form, results);
}
