const whole = new Intl.NumberFormat("en");
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const count = (number) => whole.format(number);
export const compact = (number) => short.format(number);
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const words = (name) => name.replaceAll("_", " ");
export const moment = (time) => new Date(time * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

export const clock = () => new Date().toLocaleTimeString();
export const statusInWords = (status) => (status === "blocked" ? "skipped by a failure" : words(status));
export const bytes = (size) => (size < 1000 ? counted(size, "byte") : `${short.format(size / 1000)} kB`);

/** Rounded, for a glance. */
export function dollars(usd, unpriced) {
  const small = Math.min(1 - Math.floor(Math.log10(usd)), 8);
  return exactDollars(usd, unpriced, usd >= 0.1 ? 2 : Math.max(small, 4));
}

export function exactDollars(usd, unpriced, decimals = decimalsFor([usd])) {
  if (unpriced) return usd ? `${exactDollars(usd, 0, decimals)} + unpriced` : "unpriced";
  if (usd === 0) return "$0";
  return `$${usd.toLocaleString("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals })}`;
}

/** As many as it takes to write each of these amounts in full, from four to eight. */
export function decimalsFor(amounts) {
  const isEnough = (decimals) => amounts.every((usd) => Math.abs(usd - usd.toFixed(decimals)) < 1e-10);
  return [4, 5, 6, 7].find(isEnough) ?? 8;
}

export function duration(seconds) {
  if (seconds < 0.9995) return `${Math.max(0, Math.round(seconds * 1000))} ms`;
  if (seconds < 59.95) return `${Number(seconds.toFixed(1))} s`;
  const total = Math.round(seconds);
  const [size, unit, part, partUnit] =
    total < 3600 ? [60, "min", 1, "s"] : total < 86400 ? [3600, "h", 60, "min"] : [86400, "d", 3600, "h"];
  const rest = Math.floor((total % size) / part);
  return `${Math.floor(total / size)} ${unit}${rest ? ` ${rest} ${partUnit}` : ""}`;
}

export function ago(time) {
  const seconds = Date.now() / 1000 - time;
  return seconds < 60 ? "just now" : `${duration(seconds).split(" ", 2).join(" ")} ago`;
}

/** Spells out characters that are invisible or reorder text, so that what is approved is what was read. */
export function revealed(text) {
  // Also spaces other than the usual one, the blank of Braille, and white space at either end.
  const hidden = /(?![\n ])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800\ufffc]/gu;
  const spelled = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  const spelledEach = (space) => [...space].map(spelled).join("");
  const [start, end] = [text.length - text.trimStart().length, text.trimEnd().length];
  if (end === 0) return spelledEach(text);
  return spelledEach(text.slice(0, start)) + text.slice(start, end).replace(hidden, spelled) + spelledEach(text.slice(end));
}
