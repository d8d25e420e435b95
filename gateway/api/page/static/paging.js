// The pages of a session's tab.

import { el, failure, redraw } from "./dom.js";

/** Like `loader`, but says that it is loading, and keeps the focus on the button that turned the page. */
export function paging(target, waitingFor, build) {
  const [sign, page] = [el("p.loading", { role: "status" }, `Loading ${waitingFor}…`), el("div")];
  target.append(sign, page);
  let latest = 0;
  return async (start) => {
    const call = ++latest;
    sign.hidden = false;
    const content = await build(start).catch(failure);
    if (call !== latest) return;
    sign.hidden = true;
    redraw(page, content);
  };
}
