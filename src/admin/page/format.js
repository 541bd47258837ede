// @ts-check
// Numbers and states as people read them.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

/**
 * The worst first.
 * @type {Record<State, {label: string, tone: import("./dom.js").Tone, rank: number}>}
 */
export const STATES = {
  down: { label: "down", tone: "bad", rank: 0 },
  ejected: { label: "ejected", tone: "bad", rank: 1 },
  notReady: { label: "not ready", tone: "warn", rank: 2 },
  trial: { label: "on trial", tone: "warn", rank: 3 },
  drained: { label: "drained", tone: "idle", rank: 4 },
  draining: { label: "draining", tone: "idle", rank: 5 },
  checking: { label: "checking", tone: "idle", rank: 6 },
  healthy: { label: "healthy", tone: "ok", rank: 7 },
};

/** @param {number} value */
export const count = (value) => WHOLE.format(value);

/**
 * @param {number} value
 * @param {string} noun
 */
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number} value */
export const amount = (value) => (value < 10 ? `${Number(value.toFixed(1))}` : count(value));

/**
 * @param {number} value
 * @param {string[]} units Each a thousand times the last.
 */
function scaled(value, units) {
  const step = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), units.length - 1);
  return `${amount(value / 1000 ** step)} ${units[step]}`;
}

/** @param {number} value */
export const bytes = (value) => scaled(value, ["B", "kB", "MB", "GB", "TB", "PB"]);

/** @param {number} seconds */
export const latency = (seconds) => scaled(seconds * 1e6, ["µs", "ms", "s"]);

/** @param {number} seconds */
export function age(seconds) {
  if (seconds < 120) return `${Math.floor(seconds)} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  if (seconds < 172800) return `${Math.floor(seconds / 3600)} h`;
  return `${Math.floor(seconds / 86400)} d`;
}

/**
 * The local time, and the day unless it is today.
 * @param {Date} date
 */
export function clock(date) {
  const time = date.toLocaleTimeString("en-GB");
  if (date.toDateString() === new Date().toDateString()) return time;
  return `${date.toLocaleDateString("en-GB", { day: "numeric", month: "short" })} ${time}`;
}

/**
 * The first few of many.
 * @param {string[]} names
 * @param {number} most
 */
export function some(names, most) {
  const rest = names.length > most ? ` and ${count(names.length - most)} more` : "";
  return names.slice(0, most).join(", ") + rest;
}
