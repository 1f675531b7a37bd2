// Numbers, times and users' text, as people read them.

/** More than a worker's error may have. */
const MOST_CHARACTERS = 2000;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number} number */
export const count = (number) => number.toLocaleString("en");

/** @param {number} number */
export const short = (number) => compact.format(number);

/** @param {number} number @param {string} noun */
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @param {number} size */
export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${+(size / 1024 ** power).toFixed(power > 0 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} micros */
export function latency(micros) {
  if (micros < 1000) return `${micros} µs`;
  return micros < 1e6
    ? `${+(micros / 1e3).toPrecision(3)} ms`
    : `${+(micros / 1e6).toPrecision(3)} s`;
}

/** In one unit, as the broker's own sentences have it. @param {number} millis */
export function age(millis) {
  const seconds = Math.max(0, millis / 1000);
  const units = /** @type {const} */ ([
    [86_400, "d"],
    [3600, "h"],
    [60, "m"],
  ]);
  const [size, unit] = units.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)}${unit}`;
}

/** @param {string | null} time */
export const ago = (time) => (time ? `${age(Date.now() - Date.parse(time))} ago` : "");

/** Short, and with no character that hides itself or reorders its neighbours. @param {string} text */
export function visible(text) {
  const escape = (/** @type {string} */ one) =>
    one === "\n" ? "↵" : `\\u${one.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return (
    text.slice(0, MOST_CHARACTERS).replace(/[\p{Cc}\p{Bidi_Control}]/gu, escape) +
    (text.length > MOST_CHARACTERS ? "…" : "")
  );
}

/** @param {{payload?: string, payload_base64?: string}} event */
export const payload = (event) => (event.payload ?? `base64: ${event.payload_base64}`) || "(empty)";
