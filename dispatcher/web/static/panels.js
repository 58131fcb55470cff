// Warnings, pools, workers and teams.

import { h } from "./dom.js";
import { queueReason } from "./summary.js";
import { REASONS, count, duration, isLimit, joined, link, number, outOf, pill } from "./words.js";

const MOST_CELLS = 32;

export function warnings({ status }) {
  const missing = (process, tone, harm) =>
    h("p.banner", { class: tone },
      h("strong", `No ${process} is alive.`), ` ${harm} until `, h("code", `dispatcher ${process}`), " is started.");
  return [
    status.workers.length === 0 && missing("worker", "bad", "Nothing runs"),
    !status.sweeper && missing("sweeper", "warn", "Old results pile up"),
  ];
}

export function pools({ status }) {
  if (status.pools.length === 0) return h("p.empty", "The role has no subagents yet.");
  return h("ul.list", status.pools.map((pool) => {
    const full = pool.waiting > 0 && pool.waiting >= pool.max_queue_depth;
    return h("li.pool", { key: pool.model },
      h("p.spread",
        h("strong.clip", { title: pool.model }, pool.model),
        h("span", outOf(pool.active, pool.max_concurrent))),
      slots(pool),
      h("p.spread.muted",
        h("span", { class: pool.waiting > 0 && (full ? "bad" : "warn") },
          `Queue ${outOf(pool.waiting, pool.max_queue_depth)}`, pool.waiting > 0 && `: ${REASONS[queueReason(pool)]}`),
        h("span", pool.sync_reserved > 0 && `${number(pool.sync_reserved)} reserved`)),
      pool.paused_ms > 0 && h("p.bad", `The provider asked for a pause: ${duration(pool.paused_ms)} left`));
  }));
}

// Background slots fill from the left, and the sync lane from its reserve on the right.
function slots(pool) {
  if (!isLimit(pool.max_concurrent)) return null;
  const size = Math.max(pool.max_concurrent, pool.active);
  const sync = pool.active - pool.background;
  const reserved = Math.min(Math.max(pool.sync_reserved - sync, 0), size - pool.active);
  const runs = { busy: pool.background, free: size - pool.active - reserved, reserved, sync };
  const label = `${pool.background} background, ${sync} sync, ${runs.free} free, ${reserved} free for the sync lane`;
  const cells = Object.entries(runs).flatMap(([kind, length]) =>
    size > MOST_CELLS
      ? [length > 0 && h("i", { class: kind, "--share": length })]
      : Array.from({ length }, () => h("i", { class: kind })));
  return h("div.slots", { role: "img", "aria-label": label, title: label }, cells);
}

export function processes({ status }) {
  return joined(count(status.workers.length, "worker"), count(status.sweepers.length, "sweeper"));
}

export function workers({ status }) {
  if (status.workers.length === 0) return h("p.empty", "None is alive.");
  return h("ul.list.tight", status.workers.map((worker) =>
    h("li.spread", { key: worker.id, title: worker.id },
      h("span.clip", worker.host || worker.id, " ", h("span.muted", worker.pid > 0 && `pid ${worker.pid}`)),
      h("span.muted", worker.tasks > 0 ? count(worker.tasks, "task") : "idle"))));
}

export function teams(fleet) {
  if (fleet.teams.length === 0) return h("p.empty", "No teams. A planner or a script can create one.");
  return h("ul.list", fleet.teams.map((team) =>
    h("li.team", { key: team.name },
      h("p.spread",
        h("strong.clip", team.name),
        h("span.muted", joined(`${outOf(team.working, team.max_working)} working`, count(team.live, "open task")))),
      h("ul", team.members.map(member)))));
}

function member({ name, subagent, task_id, state }) {
  const label = [name, " ", h("span.muted", subagent)];
  return h("li.spread", { key: name },
    task_id ? h("a.clip", { href: link(task_id) }, label) : h("span.clip", label),
    pill(state));
}
