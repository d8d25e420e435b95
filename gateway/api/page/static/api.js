// Calls to the gateway. The admin key stays in this tab's sessionStorage and travels only in a header.

import { exact } from "./format.js";

const KEY = "pane-admin-key";

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const keepKey = (key) => sessionStorage.setItem(KEY, key);

async function call(path, options = {}, alsoFine = 200) {
  const headers = hasKey() ? { authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  const response = await fetch(path, { headers, cache: "no-store", ...options }).catch(() => {
    throw new Error("The gateway does not answer.");
  });
  if (response.ok || response.status === alsoFine) return response;
  if (response.status === 401) dispatchEvent(new Event("unauthorized"));
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The gateway answered ${response.status}.`);
}

// For each parsed object, the numbers in it that JavaScript would write differently.
const sources = new WeakMap();

/** `holder[key]` as a filter must spell it: the gateway tells 1.0 from 1, and JavaScript does not. */
export const spelt = (holder, key) => sources.get(holder)?.get(key) ?? exact(holder[key]);

/** An integer too large for a JavaScript number keeps its digits, which `JSON.stringify` writes out again. */
function keepDigits(key, value, context) {
  if (typeof value === "number" && context && context.source !== String(value)) {
    sources.set(this, (sources.get(this) ?? new Map()).set(key, context.source));
  }
  return /^-?\d+$/.test(context?.source) && !Number.isSafeInteger(value) ? JSON.rawJSON(context.source) : value;
}

/** One page of a list, as `{items, next}`. `next` is the cursor of the page after it, or null. */
export async function getPage(path, query = {}) {
  const response = await call(`${path}?${new URLSearchParams(query)}`);
  return { items: JSON.parse(await response.text(), keepDigits), next: response.headers.get("x-pane-next") };
}

export const get = async (path, query) => (await getPage(path, query)).items;
export const getBlob = async (path, query) => (await call(`${path}?${new URLSearchParams(query)}`)).blob();
export const getText = async (path) => (await call(path)).text();
export const getHealth = async () => (await call("health", {}, 503)).json();
