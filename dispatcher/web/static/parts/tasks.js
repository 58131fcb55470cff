// Draws tasks for several views: as rows, as a tree, and the buttons that retry or cancel many at once.

import { useState } from "preact/hooks";
import { Button, act, say } from "../lib/actions.js";
import { a, h, link, route, taskLink } from "../lib/dom.js";
import { call, query, useNow, useRead } from "../lib/server.js";
import {
  age,
  ago,
  columnOfDollars,
  costOf,
  count,
  given,
  isLive,
  joined,
  moment,
  number,
  outOf,
  stateName,
  subagentName,
  title,
} from "../lib/words.js";
import { Rows, loaded, pill } from "./basics.js";
import { reasonLabel } from "./fleet.js";

const BRANCH_ROWS = 25;
const OPEN_BRANCHES = 3; // each open branch is one more call a second

export const itemsDone = ({ done, total, failed }) =>
  joined(`${outOf(done, total)} done`, failed && `${number(failed)} failed`);

/** Says why the task is stuck or has failed, or else what it last did. Returns `[text, tone]`. */
export function remark(task) {
  const { items, activity, error } = task;
  if (task.retried_as) return [joined("retried", error?.message), "muted"];
  if (error) return [error.message, task.state === "cancelled" ? "muted" : "bad"];
  if (isLive(task) && task.failed_calls > 0) {
    return [`${count(task.failed_calls, "failed call")} in a row: the model ${task.last_failure}`, "warn"];
  }
  if (task.waiting_on) {
    const detail = { key: task.key, retry: task.last_error?.message }[task.waiting_on];
    const isOwnChoice = ["children", "sleep"].includes(task.waiting_on);
    return [joined(reasonLabel(task.waiting_on), detail), isOwnChoice ? "muted" : "warn"];
  }
  if (items) return [itemsDone(items), "muted"];
  if (!isLive(task)) {
    const changed = task.changes && `${count(task.changes.files, "file")} changed`;
    return [joined(changed, task.retry_of && "a retry", task.retries > 0 && `on try ${task.retries + 1}`), "muted"];
  }
  return [
    joined(task.attempts > 1 && `attempt ${task.attempts}`, activity?.last_tool || activity?.last_output),
    "muted",
  ];
}

/** Draws a task as one row. `wide` adds its request, and when it was submitted or ended. */
export function taskRow(task, now, { depth = 0, wide = false } = {}) {
  const [said, tone] = remark(task);
  return h(
    "a.task",
    { href: taskLink(task.id), style: { "--depth": Math.min(depth, 6) }, class: wide ? "wide" : depth > 0 && "nested" },
    pill(task.state),
    h("span.what.clip", h("span.who", task.member ?? subagentName(task.subagent)), " ", h("bdi", title(task))),
    h("span.why.clip", { class: tone }, said),
    wide && [h("bdi.where.clip.muted", task.request), h("span.when.muted", ago(task.ended_at ?? task.created_at, now))],
    h("span.age.muted", age(task, now)),
    h(
      "span.cost",
      task.usage.cost > 0 ? columnOfDollars(task.usage.cost) : task.usage.unpriced_tokens > 0 && "unpriced",
      task.usage.unconfirmed_cost > 0 && h("abbr", { title: costOf(task.usage) }, " +?"),
    ),
  );
}

export const columnNames = () =>
  h(
    "div.task.wide.names",
    { "aria-hidden": "true" },
    Object.entries({
      state: "State",
      what: "Task",
      why: "Why",
      where: "Request",
      when: "When",
      age: "Time",
      cost: "Cost",
    }).map(([column, name]) => h("span", { class: column }, name)),
  );

/** Draws the newest tasks that match `filter`, oldest first. Each opens to show its own children. */
export function Tree({ filter, depth = 0, whenEmpty = null }) {
  const read = useRead(query("api/tasks", { ...filter, limit: BRANCH_ROWS + 1 }));
  return loaded(read, (newest) => {
    const tasks = newest.slice(0, BRANCH_ROWS).reverse();
    const few = tasks.filter((task) => task.has_children).length <= OPEN_BRANCHES;
    return [
      h(Rows, { items: tasks, whenEmpty, row: (task) => h(Branch, { task, depth, startsOpen: few && depth < 2 }) }),
      newest.length > BRANCH_ROWS &&
        h(
          "p.note",
          h("span.muted", `These are the latest ${BRANCH_ROWS}. `),
          a(link("tasks", filter), "List them all"),
        ),
    ];
  });
}

function Branch({ task, depth, startsOpen }) {
  const [open, setOpen] = useState(startsOpen);
  const now = useNow();
  return [
    h(
      "div.branch",
      task.has_children
        ? h("button.twist", {
            "aria-expanded": open,
            "aria-label": `Children of ${title(task)}`,
            onClick: () => setOpen(!open),
          })
        : h("span"),
      taskRow(task, now, { depth }),
    ),
    task.has_children && open && h(Tree, { filter: { child_of: task.id }, depth: depth + 1 }),
  ];
}

// Retrying or cancelling every task that a filter names. The question gives the filter and their exact number, and the
// action reaches no task that was submitted, or failed, after they were counted.

export const FILTER_NAMES = {
  state: "State",
  subagent: "Subagent",
  model: "Model",
  code: "Error code",
  exception: "Exception",
  request: "Request",
  tenant: "Tenant",
  parent: "Top-level tasks of",
  child_of: "Children of",
  waiting_on: "Waiting on",
  since: "Submitted since",
  until: "Submitted before",
};

function scopeOf({ retried, ...filter }) {
  const write = { state: stateName, since: moment, until: moment };
  const rows = Object.entries(filter).map(([name, value]) => [
    FILTER_NAMES[name] ?? name,
    write[name]?.(value) ?? value,
  ]);
  const isNarrowed = filter.request ?? filter.tenant ?? filter.parent ?? filter.child_of;
  return { Scope: !isNarrowed && "Every request of the fleet", ...Object.fromEntries(rows) };
}

/** Counts the filter's tasks, and asks `ask(count)`. If the user agrees, sends the filter, pinned to that count. */
async function actOnAll(path, wanted, ask, outcome) {
  const [filter, { signal }] = [given(wanted), route.get()];
  const counts = await call("GET", query("api/counts", filter)).catch((error) => say(error.message, "bad"));
  if (!counts || signal.aborted) return;
  if (counts.total === 0) return say("No such task is left.", "warn");
  await act({
    ask: { ...ask(counts.total), scope: scopeOf(filter) },
    send: async (request, { repeated }) =>
      outcome(await request("POST", path, { ...filter, as_of: counts.as_of }), repeated),
  });
}

export function retryAll(filter) {
  const ask = (total) => ({
    title: `Retry ${count(total, filter.state === "cancelled" ? "cancelled task" : "failed task")}?`,
    text: "Each goes on from where it had got to, and may spend money. A failed tree is redone once, from its top.",
    action: `Retry ${number(total)}`,
  });
  function outcome({ retried, refused, reasons }, repeated) {
    if (refused > 0) {
      const others = repeated ? "The others have been retried." : `Retried ${number(retried)}.`;
      return { warning: `${count(refused, "task")} could not be retried: ${reasons[0]}. ${others}` };
    }
    if (repeated) return "They have been retried.";
    return retried > 0 ? `Retried ${count(retried, "task")}.` : { warning: "None was left to retry." };
  }
  return actOnAll("api/bulk/retry", { ...filter, state: filter.state || "failed", retried: false }, ask, outcome);
}

export const RetryAll = ({ filter, label, ...props }) => h(Button, { action: () => retryAll(filter), ...props }, label);

export function cancelAll(filter) {
  const ask = (total) => ({
    title: `Cancel ${count(total, "live task")}?`,
    text: "They stop at once, with all their descendants.",
    action: `Cancel ${count(total, "task")}`,
    danger: true,
  });
  const outcome = ({ cancelled }, repeated) =>
    repeated ? "They are cancelled." : `Cancelled ${count(cancelled, "task")}.`;
  return actOnAll("api/bulk/cancel", { ...filter, state: filter.state || "live" }, ask, outcome);
}
