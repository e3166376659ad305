// Values as people read and write them.

const UNITS = { d: 86_400, h: 3600, m: 60, s: 1, ms: 0.001 };
const locale = "en";

/** An enum's value without its prefix, as in `pending cleanup`. */
export const word = (value, prefix) =>
  value.replace(`${prefix}_`, "").replace("UNSPECIFIED", "").replaceAll("_", " ").toLowerCase();

export const sentence = (text) =>
  `${text.charAt(0).toUpperCase()}${text.slice(1)}${/[.?]$/.test(text) ? "" : "."}`;

export const number = (value) =>
  value.toLocaleString(
    locale,
    value > 0 && value < 1
      ? { maximumSignificantDigits: 2 }
      : { maximumFractionDigits: value < 100 ? 1 : 0 },
  );

export const count = (value, one, many = `${one}s`) =>
  `${number(value)} ${value === 1 ? one : many}`;

export const money = (value) =>
  value.toLocaleString(
    locale,
    value > 0 && value < 0.01
      ? { maximumSignificantDigits: 2 }
      : { minimumFractionDigits: 2, maximumFractionDigits: 2 },
  );

export function hours(seconds) {
  if (seconds > 0 && seconds < 18) return "<0.01";
  return (seconds / 3600).toLocaleString(locale, {
    minimumFractionDigits: 2,
    maximumFractionDigits: 2,
  });
}

export function bytes(value) {
  const power = Math.min(Math.floor(Math.log2(value || 1) / 10), 4);
  return `${number(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** The bytes in a size as the core writes it. */
export const parseSize = (text) => parseFloat(text) * 1024 ** ("KMGT".indexOf(text.at(-3)) + 1);

/** In its one largest unit. */
export function roughly(seconds) {
  if (seconds < 1) return `${number(seconds * 1000)} ms`;
  const unit = ["d", "h", "m"].find((it) => seconds >= 2 * UNITS[it]) ?? "s";
  return `${seconds < 10 ? number(seconds) : Math.floor(seconds / UNITS[unit])}${unit}`;
}

/** A proto's duration, such as `5400s`, as in `90m`. */
export function duration(text) {
  if (!text) return "";
  const seconds = parseFloat(text);
  const unit = Object.keys(UNITS).find((it) => seconds % UNITS[it] === 0) ?? "s";
  return `${seconds / UNITS[unit]}${unit}`;
}

/** The inverse, which also takes `1h 30m`. */
export function parseDuration(text) {
  const part = /(\d+(?:\.\d+)?)\s*(ms|[dhms])\s*/gi;
  if (text.replace(part, "")) throw new Error("write it like 90s, 15m or 7d");
  const parts = [...text.matchAll(part)].map(
    ([, value, unit]) => value * UNITS[unit.toLowerCase()],
  );
  return `${parts.reduce((sum, it) => sum + it, 0).toFixed(3)}s`;
}

export const secondsBetween = (from, to) => (new Date(to ?? Date.now()) - new Date(from)) / 1000;

export function fromNow(time) {
  const seconds = Math.trunc(secondsBetween(time));
  if (seconds === 0) return "now";
  return seconds > 0 ? `${roughly(seconds)} ago` : `in ${roughly(-seconds)}`;
}

export const exactly = (time) =>
  new Date(time).toLocaleString(locale, {
    dateStyle: "medium",
    timeStyle: "medium",
    hourCycle: "h23",
  });

/** Its start, which is its time, and its end, which tells it from others of that millisecond. */
export const shortId = (id) => `${id.slice(0, 13)}…${id.slice(-4)}`;
