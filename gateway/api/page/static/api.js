// Calls to the gateway. The admin key stays in this tab's sessionStorage and travels only in a header.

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

/** An integer too large for a JavaScript number keeps its digits, which `JSON.stringify` writes out again. */
function keepDigits(key, value, context) {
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
