// Building elements. A string child always becomes a text node, never markup.

/** `el("a.link", {href}, "text", child)`. The properties are optional; null and false children are skipped. */
export function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object) {
    const { style = {}, ...properties } = children.shift();
    Object.assign(element, properties);
    for (const [key, value] of Object.entries(style)) element.style.setProperty(key, value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false).map(visible));
  return element;
}

/**
 * Like `fill`, but changes only what differs, so the reader keeps their selection, focus and scroll position.
 * An element that stays takes the new one's attributes and `onclick`, and no other property.
 */
export function redraw(element, ...children) {
  patch(element, fill(document.createElement("div"), children));
  return element;
}

function patch(shown, wanted) {
  const nodes = [...wanted.childNodes];
  const keys = new Set(nodes.map(keyOf));
  for (const old of [...shown.childNodes]) if (keyOf(old) && !keys.has(keyOf(old))) old.remove();
  nodes.forEach((node, index) => {
    const old = shown.childNodes[index];
    if (!old || keyOf(old) !== keyOf(node)) shown.insertBefore(node, old ?? null);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old instanceof Element) patchElement(old, node);
    else if (old.data !== node.data) old.data = node.data;
  });
  while (shown.childNodes.length > nodes.length) shown.lastChild.remove();
}

/** A row with a key stays the same element when other rows arrive above it. */
const keyOf = (node) => node.dataset?.key;

function patchElement(old, node) {
  for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
    const value = node.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    // The page's policy forbids setting the style attribute, and allows this.
    else if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  old.onclick = node.onclick;
  patch(old, node);
}

/** Control characters would hide recorded text, or turn it around. */
function visible(child) {
  const escape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return typeof child === "string" ? child.replace(/[\x00-\x08\x0b-\x1f\x7f\u202a-\u202e\u2066-\u2069]/g, escape) : child;
}

/** Text from a rollout, which runs in the direction of its own script. */
export const recorded = (text) => el("bdi", text);
export const link = (place, ...children) => el("a", { href: `#${new URLSearchParams(place)}` }, children);
export const card = (name, title, ...body) => el(`section.card.${name}`, el("h2", title), body);
export const badge = (text, tone = "") => el(`span.badge.${tone}`, text);
export const empty = (text) => el("p.empty", text);
export const failure = (error) => el("p.failure", { role: "alert" }, error.message);
export const legendEntry = (tone, text) => el("span.entry", el(`i.${tone}`), text);
export const button = (text, onclick, disabled = false) => el("button", { type: "button", onclick, disabled }, text);

export function stat(label, value, note, tone = "") {
  return el("div.stat", el("span.label", label), el(`strong.${tone}`, value), el("span.note", note));
}

export function meter(share, tone = "") {
  return el("div.meter", el(`i.${tone}`, { style: { width: `${Math.min(100, 100 * share)}%` } }));
}

export function table(headings, rows, keys = []) {
  const head = el("tr", headings.map((heading) => el("th", heading)));
  const body = rows.map((cells) => el("tr", cells.map((cell) => el("td", cell))));
  keys.forEach((key, index) => (body[index].dataset.key = key));
  return el("div.scroll", el("table", el("thead", head), el("tbody", body)));
}

/** Returns a function that fills `target` with what `build` gives, or with its error. The last call wins. */
export function loader(target, build) {
  let latest = 0;
  return async (...parameters) => {
    const call = ++latest;
    const content = await build(...parameters).catch(failure);
    if (call === latest) fill(target, content);
  };
}

export function pager(start, size, total, noun, go) {
  const end = Math.min(start + size, total);
  const last = Math.max(0, Math.ceil(total / size) - 1) * size;
  const range = [Math.min(start + 1, total), end, total].map((number) => number.toLocaleString("en"));
  return el(
    "div.pager",
    el("span.note", `${noun} ${range[0]}–${range[1]} of ${range[2]}`),
    total > size && [
      button("First", () => go(0), !start),
      button("Earlier", () => go(Math.max(0, start - size)), !start),
      button("Later", () => go(end), end >= total),
      button("Last", () => go(last), end >= total),
    ],
  );
}

/** A link that looks like a button, and shows whether it is the chosen one. */
export const chip = (place, text, chosen) => Object.assign(link(place, text), { className: chosen ? "chip chosen" : "chip" });
