// Shows the fleet at a glance: the figures, why tasks wait, the busiest requests, the models, workers and teams.

import { a, h, link, requestLink, taskLink } from "../lib/dom.js";
import { feed, useRead } from "../lib/server.js";
import {
  ago,
  compact,
  count,
  dollars,
  duration,
  isLimit,
  isLive,
  joined,
  number,
  outOf,
  savings,
  sum,
} from "../lib/words.js";
import { releaseButton } from "../parts/accounts.js";
import { Rows, card, empty, pill } from "../parts/basics.js";
import { health, providerBatches, queue, reasonLabel, slots, slotsInUse, waiters } from "../parts/fleet.js";
import { taskRow } from "../parts/tasks.js";
import { budget } from "./requests.js";

export function Overview() {
  const { fleet, history, settings } = feed.use();
  return [
    summary(fleet, history),
    h(
      "div.columns.overview",
      requests(fleet, settings.subagents[0]?.id),
      h(
        "div.stack",
        waits(fleet),
        models(fleet),
        providerBatches(fleet.status.provider_batches, fleet.status.now),
        h(Schedules),
        workers(fleet),
        teams(fleet),
      ),
    ),
  ];
}

function requests(fleet, subagent = "SUBAGENT") {
  const tasks = new Map(fleet.tasks.map((task) => [task.id, task]));
  const items = fleet.requests.map((request, index) => ({
    ...request,
    id: request.parent,
    rows: fleet.trees[index].map(([id, depth]) => ({ id, task: tasks.get(id), depth })),
  }));
  const unseen = fleet.live_requests - items.filter((request) => request.live_tasks > 0).length;
  const whenEmpty = empty(
    "No tasks yet",
    h("p", "Submit one, and it shows here at once:"),
    h("code", `dispatcher submit ${subagent} "a prompt"`),
  );
  return card(
    "Requests",
    a(
      link("requests"),
      unseen > 0 ? `${number(fleet.live_requests)} live, ${number(unseen)} not shown here` : "See all",
    ),
    h(Rows, { class: "requests", items, whenEmpty, row: (request) => requestWithTree(request, fleet.status.now) }),
  );
}

function requestWithTree(request, now) {
  const unseen = request.live_tasks - request.rows.filter(({ task }) => isLive(task)).length;
  const tasksIn = (state) => link("tasks", { request: request.id, state });
  return h(
    "section.request",
    { "aria-label": request.id },
    h(
      "header",
      h("h3.clip", a(requestLink(request.id), request.id)),
      h("span.muted", request.live_tasks > 0 ? count(request.live_tasks, "live task") : "idle"),
      request.failed_tasks > 0 && h("a.bad", { href: tasksIn("failed") }, `${number(request.failed_tasks)} failed`),
      budget(request),
    ),
    request.closed && h("p.note.bad", "Closed to new work"),
    request.exhausted && h("p.note.bad", `Budget spent: ${request.exhausted}`),
    h(Rows, { items: request.rows, row: ({ task, depth }) => taskRow(task, now, { depth }) }),
    unseen > 0 && h("p.note", h("a.muted", { href: tasksIn("live") }, `and ${count(unseen, "more live task")}`)),
  );
}

/** Adds up the waiters of each reason over all models, the commonest reason first. */
const byReason = (waiting) =>
  [...Map.groupBy(waiting, (wait) => wait.reason)]
    .map(([reason, waits]) => ({ reason, model: null, waits, count: sum(waits, (wait) => wait.count) }))
    .sort((one, other) => other.count - one.count);

function waits({ waiting, held_items }) {
  // No filter names the tasks that have no model, so a reason that has any is counted over all models.
  const counted = byReason(waiting).flatMap((all) => (all.waits.every((wait) => wait.model) ? all.waits : all));
  const batches = Object.keys(held_items);
  const held = { reason: "items", count: sum(Object.values(held_items), Number) };
  const items = [...counted, held].filter((wait) => wait.count > 0).sort((one, other) => other.count - one.count);
  const heldItems = () => [
    h(
      "p.spread",
      h("strong.clip", "items held by their batch"),
      h(
        "a.warn",
        { href: batches.length > 1 ? link("tasks", { subagent: "@batch", state: "running" }) : taskLink(batches[0]) },
        h("strong", number(held.count)),
      ),
    ),
    h(
      "p.small.muted",
      "A batch or a map starts only ",
      h("code", "max_concurrency"),
      " items at once, and fills at most half a queue.",
    ),
  ];
  const row = (wait) => (wait.reason === "items" ? heldItems() : waiters(wait, wait.model));
  const id = (wait) => `${wait.reason} ${wait.model}`;
  return card(
    "Why tasks wait",
    null,
    h(Rows, { class: "list", items, id, row, whenEmpty: h("p.empty", "No task waits.") }),
  );
}

function models({ status }) {
  const row = (pool) =>
    h(
      "li",
      { key: pool.model },
      h("p.spread", h("strong.clip", pool.model), h("span", slotsInUse(pool), pool.auto && h("span.muted", " auto"))),
      slots(pool),
      h(
        "p.spread.small.muted",
        queue(pool),
        health(pool) ?? h("span", pool.sync_reserved > 0 && `${number(pool.sync_reserved)} reserved`),
      ),
    );
  return card(
    "Models",
    a(link("models"), "Manage"),
    status.pools.length > 0 ? h("ul.list", status.pools.map(row)) : h("p.empty", "The role has no subagents yet."),
  );
}

function Schedules() {
  const { now } = feed.use().fleet.status;
  const items = useRead("api/schedules", Math.floor(now / 3000)).data ?? [];
  const row = ({ name, subagent, cron, timezone, every_ms, next_at, last_at, last_task, skipped, problem }) => [
    h(
      "p.spread",
      h("span.clip", h("strong", name), " ", h("span.muted", subagent)),
      next_at > now ? h("span", `in ${duration(next_at - now)}`) : h("span.warn", "due"),
    ),
    h(
      "p.spread.small.muted",
      h("span.clip", cron ? [h("code", cron), ` ${timezone}`] : `every ${duration(every_ms)}`),
      last_task ? a(taskLink(last_task), `ran ${ago(last_at, now)}`) : h("span", "has not run yet"),
    ),
    skipped > 0 && h("p.small.warn", `${count(skipped, "time")} skipped, since the run before was still live.`),
    problem && h("p.small.bad", problem),
  ];
  return items.length > 0 && card("Schedules", null, h(Rows, { class: "list", items, id: (each) => each.name, row }));
}

function workers({ status }) {
  const row = (worker) =>
    h(
      "li.spread",
      { key: worker.id },
      h("span.clip", worker.host || worker.id, " ", h("span.muted", worker.pid > 0 && `pid ${worker.pid}`)),
      h("span.muted", worker.tasks > 0 ? count(worker.tasks, "task") : "idle"),
    );
  const sweepers = status.sweeper && count(status.sweepers.length, "sweeper");
  return card(
    "Workers",
    h("span.muted", joined(count(status.workers.length, "worker"), sweepers)),
    status.workers.length > 0 ? h("ul.list.tight", status.workers.map(row)) : h("p.empty", "None is alive."),
  );
}

function teams(fleet) {
  const row = (team) => [
    h(
      "p.spread",
      h("strong.clip", team.name),
      h("span.muted", joined(`${outOf(team.working, team.max_working)} working`, count(team.live, "open task"))),
    ),
    h("ul.members", team.members.map(member)),
  ];
  return (
    fleet.teams.length > 0 &&
    card("Latest teams", null, h(Rows, { class: "list", items: fleet.teams, id: (team) => team.name, row }))
  );
}

function member({ name, subagent, task_id, state }) {
  const label = [name, " ", h("span.muted", subagent)];
  return h(
    "li.spread",
    { key: name },
    task_id ? h("a.clip", { href: taskLink(task_id) }, label) : h("span.clip", label),
    pill(state),
  );
}

// The three figures at the top: what runs, what waits and why, and what it costs. Each has its chart.

const WINDOW_MS = 20_000; // each point of a chart is an average over this long
const LEAST_SPAN_MS = 60_000;
const WIDTH = 300;
const HEIGHT = 60;

const perMs = (a, b, field) => (b[field] - a[field]) / (b.at - a.at || 1);

// The charts. `between` works a chart's value out from the fleet's totals at two moments.
const THROUGHPUT = {
  name: "Throughput",
  between: (a, b) => perMs(a, b, "completed") * 60_000,
  format: (rate) => `${rate < 10 ? compact(rate) : number(rate)} tasks/min`,
};
const WAITING_TIME = {
  name: "Wait at start",
  between: (a, b) => (b.started > a.started ? (b.waited_ms - a.waited_ms) / (b.started - a.started) : 0),
  format: (ms) => (ms >= 1000 && ms < 10_000 ? `${(ms / 1000).toFixed(1)} s` : duration(ms)),
};
const COST = {
  name: "Cost",
  between: (a, b) => perMs(a, b, "cost") * 3_600_000,
  format: (rate) => `${dollars(rate)}/h`,
};

function summary({ status, totals, states, waiting, requests, held_items, unpriced_models }, history) {
  const { day, month } = status;
  const ofLimit = ({ limit, cost }) => (limit === null ? "" : `of ${dollars(limit, cost)} `);
  const slots = sum(status.pools, (pool) => pool.max_concurrent);
  const ends = ["completed", "failed", "cancelled"].map((end) => `${number(totals[end])} ${end}`);
  const waiters = sum(waiting, (wait) => wait.count);
  const heldItems = sum(Object.values(held_items), Number);
  const saved = savings({
    cache: sum(status.pools, (pool) => pool.saved.cache),
    tier: sum(status.pools, (pool) => pool.saved.tier),
  });
  const isUnpriced = unpriced_models.length > 0 || requests.some((request) => request.unpriced_tokens);
  return h(
    "div.summary",
    tile(
      "Running",
      link("tasks", { state: "running" }),
      number(states.running ?? 0),
      isLimit(slots) && `on ${count(slots, "slot")}`,
      `In all: ${joined(...ends)}`,
      chart(THROUGHPUT, history),
    ),
    tile(
      "Waiting",
      null,
      number(waiters),
      [waiters === 1 ? "task" : "tasks", heldItems > 0 && `, and ${count(heldItems, "item")} of batches`],
      joined(...byReason(waiting).map((all) => `${reasonLabel(all.reason)} (${number(all.count)})`)) ||
        (heldItems > 0 ? "Batches start only so many items at once" : "Nothing is held up"),
      chart(WAITING_TIME, history),
    ),
    tile(
      "Spent",
      link("requests", { show: "costliest" }),
      dollars(day.cost, day.limit ?? day.cost),
      `${ofLimit(day)}today (UTC)`,
      [
        h("p", joined(`${dollars(month.cost)} ${ofLimit(month)}this month`, `${dollars(totals.cost)} in all`)),
        month.unconfirmed > 0 &&
          h(
            "p.warn",
            `${dollars(day.unconfirmed)} more unconfirmed today`,
            month.unconfirmed > day.unconfirmed && `, ${dollars(month.unconfirmed)} this month`,
            " ",
            releaseButton(month.unconfirmed),
          ),
        isUnpriced &&
          h("p.warn", "These costs leave out unpriced tokens", unpriced_models.length > 0 && `: ${unpriced_models.join(", ")}`),
        saved && h("p.good", `Saved ${saved}`),
      ],
      chart(COST, history),
    ),
  );
}

function tile(name, href, figure, unit, detail, plot) {
  return h(
    "section.card.tile",
    { class: name.toLowerCase(), "aria-label": name },
    h("h2", name),
    h("p.figure", href ? a(href, h("strong", figure)) : h("strong", figure), " ", h("span.muted", unit)),
    h("div.detail", detail),
    plot,
  );
}

function chart({ name, between, format }, history) {
  const points = history.slice(1).map((point, index) => {
    const start = history.find((other) => point.at - other.at <= WINDOW_MS);
    // Totals fall when Redis loses its data.
    return { at: point.at, value: Math.max(between(start === point ? history[index] : start, point), 0) };
  });
  const last = points.at(-1);
  const span = Math.max(last ? last.at - points[0].at : 0, LEAST_SPAN_MS);
  const peak = Math.max(0, ...points.map((point) => point.value));
  const x = (point) => (WIDTH * (1 - (last.at - point.at) / span)).toFixed(1);
  const y = (point) => (HEIGHT - (peak && point.value / peak) * (HEIGHT - 4)).toFixed(1);
  const line = points.map((point) => `${x(point)},${y(point)}`).join(" ");
  const scale = `last ${Math.round(span / 60_000)} min`;
  const top = peak > 0 && `peak ${format(peak)}`;
  return h(
    "figure.chart",
    h("figcaption", h("span", `${name} `, h("strong", last ? format(last.value) : "…")), h("span", joined(top, scale))),
    h(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" },
      h("line", { x1: 0, x2: WIDTH, y1: HEIGHT, y2: HEIGHT }),
      last && h("path.area", { d: `M${x(points[0])},${HEIGHT} ${line} ${WIDTH},${HEIGHT}Z` }),
      last && h("path.line", { d: `M${line}` }),
    ),
  );
}
