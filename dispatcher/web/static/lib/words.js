// Writes numbers, times and states for people to read.

const UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const number = (value) => whole.format(value);
export const compact = (value) => short.format(value);
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const sum = (items, figure) => items.reduce((total, item) => total + figure(item), 0);
export const joined = (...parts) => parts.filter(Boolean).join(" · ");

/** Drops the fields that are null, undefined or empty. */
export const given = (fields) => Object.fromEntries(Object.entries(fields).filter(([, value]) => (value ?? "") !== ""));

/** Writes cents, or three significant digits below a dollar. It adds digits until `value` differs from `other`. */
export function dollars(value, other = value) {
  const write = (amount, digits) =>
    `$${amount.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: digits })}`;
  let digits = value > 0 && value < 1 ? Math.min(2 - Math.floor(Math.log10(value)), 9) : 2;
  while (digits < 9 && other !== value && write(value, digits) === write(other, digits)) digits += 1;
  return write(value, digits);
}

/** Writes the unconfirmed amount that follows a cost. It is empty for 0. */
export const plusUnconfirmed = (value) => (value > 0 ? ` + ${dollars(value)} unconfirmed` : "");

/** Writes the cost of a task or a request. Unpriced tokens are not free, so they never read as $0.00. */
export function costOf({ cost, unpriced_tokens, unconfirmed, unconfirmed_cost = unconfirmed?.cost }, other = cost) {
  const unpriced = cost > 0 ? `${dollars(cost, other)} + unpriced tokens` : "unpriced";
  return (unpriced_tokens ? unpriced : dollars(cost, other)) + plusUnconfirmed(unconfirmed_cost);
}

/** Writes what a provider's cache and its cheap tiers took off the list price. It is empty if that is nothing. */
export const savings = ({ cache, tier }) =>
  joined(
    cache > 0 && `${dollars(cache)} by the cache`,
    cache < 0 && `−${dollars(-cache)} by the cache, which has yet to pay off`,
    tier > 0 && `${dollars(tier)} by flex or batches`,
  );

/** Writes dollars with a fixed number of decimals, so that a column lines up. */
export const columnOfDollars = (value) => (value < 0.0001 ? "<$0.0001" : `$${value.toFixed(value < 100 ? 4 : 0)}`);

// People write 2147483647 for no limit.
export const isLimit = (value) => value !== null && value < 2 ** 31 - 1;
export const outOf = (value, limit) => number(value) + (isLimit(limit) ? ` of ${number(limit)}` : "");

export function duration(ms) {
  const seconds = Math.floor(Math.max(ms, 0) / 1000);
  if (seconds < 1) return `${Math.max(Math.round(ms), 0)} ms`;
  if (seconds < 60) return `${seconds} s`;
  const at = UNITS.findIndex(([, size]) => seconds >= size);
  const [[unit, size], [smaller, smallerSize]] = UNITS.slice(at);
  const rest = Math.floor((seconds % size) / smallerSize);
  return `${Math.floor(seconds / size)} ${unit}${rest > 0 ? ` ${rest} ${smaller}` : ""}`;
}

/** Says how long ago `time` was in a single unit, so that the text does not change each second. */
export const ago = (time, now) =>
  now - time < 60_000
    ? "just now"
    : `${duration(now - time)
        .split(" ", 2)
        .join(" ")} ago`;

/** Reads a time that is milliseconds since the epoch, as a number or as text, or else in ISO 8601. */
export const dateOf = (time) => new Date(Number(time) || time);
export const moment = (time) => dateOf(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const isLive = (task) => task.ended_at === null;
export const title = (task) => task.description || task.prompt || task.id;
export const subagentName = (id) => id?.replace("@", "") ?? "board";
export const stateName = (state) => (state === "pending" ? "waiting" : state);

/** Says how long the task has run, or has waited if it has not started. */
export const age = (task, now) => duration((task.ended_at ?? now) - (task.started_at ?? task.created_at));
