// Numbers as people read them.

export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
/** A small share keeps two digits, so that five in 3,000 does not read as none. */
export const percent = (part, whole) =>
  whole ? (part / whole).toLocaleString("en", { style: "percent", maximumFractionDigits: 1, maximumSignificantDigits: 2, roundingPriority: "morePrecision" }) : "–";
export const ratio = (part, whole) => (whole ? `${(part / whole).toFixed(1)}×` : "–");
/** A recorded value, never rounded: a string as it is, and anything else as JSON. */
export const exact = (value) => (typeof value === "string" ? value : JSON.stringify(value));
export const reward = (value) => (value == null ? "–" : exact(value));
/** A computed value, such as a mean: three decimals, or three significant digits if that shows more. */
export const figure = (value) =>
  value == null ? "–" : value.toLocaleString("en", { maximumFractionDigits: 3, maximumSignificantDigits: 3, roundingPriority: "morePrecision" });
export const moment = (seconds) => new Date(seconds * 1000).toLocaleString("sv");

export function duration(seconds) {
  if (seconds < 1) return `${Number((seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0))} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}
