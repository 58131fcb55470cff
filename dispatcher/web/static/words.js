// Numbers, times and states as people read them.

import { h } from "./dom.js";

export const REASONS = {
  model_full: "model full",
  parent_cap: "parent at its cap",
  team_cap: "team at its cap",
  member: "no idle member",
  dependency: "dependency",
  session: "session busy",
  children: "waits for its children",
  budget: "budget reserved by others",
  provider_pause: "provider pause",
  rate_limit: "rate limit",
  worker: "workers busy",
  no_worker: "no live worker",
};

const UNITS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const cents = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const tiny = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });

export const number = (value) => whole.format(value);
export const compact = (value) => short.format(value);
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const dollars = (value) => `$${(value > 0 && value < 0.01 ? tiny : cents).format(value)}`;
export const sum = (items, figure) => items.reduce((total, item) => total + figure(item), 0);
export const joined = (...parts) => parts.filter(Boolean).join(" · ");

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

export const isLive = (task) => task.ended_at === null;
export const title = (task) => task.description || task.prompt || task.id;
export const link = (id) => `#task=${encodeURIComponent(id)}`;
export const pill = (state) => h("span.pill", { class: state }, state === "pending" ? "waiting" : state);

/** Why the task is not getting on, or what it last did. */
export function remark(task) {
  if (task.error) return task.error.message;
  if (task.waiting_on) return REASONS[task.waiting_on] ?? task.waiting_on;
  const { items, activity } = task;
  if (items) return joined(`${outOf(items.done, items.total)} done`, items.failed && `${number(items.failed)} failed`);
  if (!isLive(task)) return "";
  return joined(task.attempts > 1 && `attempt ${task.attempts}`, activity?.last_tool || activity?.last_output);
}

/** How long it has waited, or has run. */
export const age = (task, now) => duration((task.ended_at ?? now) - (task.started_at ?? task.created_at));
