// An image of a conversation.

import { getBlob } from "./api.js";
import { el, failure, fill } from "./dom.js";

const MAX_SIDE_PX = 2048;

/**
 * An <img> cannot send the admin key, and recorded bytes that have an address could be opened as a page.
 * So they are fetched once in sight, decoded as a bitmap, and painted.
 */
export function imageView(session, sha256) {
  const frame = el("div.frame", el("span.note", "Loading…"));
  const caption = el("figcaption.note", { title: sha256 }, `Image ${sha256.slice(0, 12)}`);
  const sight = new IntersectionObserver(async (entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    sight.disconnect();
    fill(frame, await paint().catch(failure));
  });
  sight.observe(frame);

  async function paint() {
    const bitmap = await createImageBitmap(await getBlob("ui/api/image", { session, sha256 })).catch(() => {
      throw new Error("These bytes are not an image that the page can show.");
    });
    caption.append(`, ${bitmap.width} × ${bitmap.height}`);
    const scale = Math.min(1, MAX_SIDE_PX / Math.max(bitmap.width, bitmap.height));
    const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
    const canvas = el("canvas", { width, height });
    canvas.getContext("2d").drawImage(bitmap, 0, 0, width, height);
    bitmap.close();
    return el("button", { type: "button", ariaLabel: "Enlarge or shrink the image", onclick: () => frame.classList.toggle("large") }, canvas);
  }

  return el("figure", frame, caption);
}
