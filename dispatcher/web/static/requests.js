// Each request with its spend against its budget, and the tree of its tasks.

import { h } from "./dom.js";
import {
  age, compact, count, dollars, duration, isLimit, isLive, joined, link, number, pill, remark, title,
} from "./words.js";

const BUDGETS = {
  cost: [dollars, ""],
  input_tokens: [compact, " tokens in"],
  output_tokens: [compact, " tokens out"],
  sessions: [number, " sessions"],
};

const failed = (task) => task.state === "error" || task.state === "timeout";

export function requests(fleet, subagent = "SUBAGENT") {
  if (fleet.requests.length === 0) {
    return h("div.empty.roomy",
      h("strong", "No tasks yet"),
      h("p", "Submit one, and it shows here at once:"),
      h("code", `dispatcher submit ${subagent} "a prompt"`));
  }
  const tasks = new Map(fleet.tasks.map((task) => [task.id, task]));
  return fleet.requests.map((request, place) => {
    const rows = fleet.trees[place].map(([id, depth]) => ({ task: tasks.get(id), depth }));
    const unseen = request.live_tasks - rows.filter(({ task }) => isLive(task)).length;
    return h("section.request", { key: request.parent, "aria-label": request.parent },
      h("header",
        h("h3.clip", { title: request.parent }, request.parent),
        h("span.muted", request.live_tasks > 0 ? count(request.live_tasks, "live task") : "idle"),
        budget(request)),
      request.exhausted && h("p.note.bad", `Budget spent: ${request.exhausted}`),
      h("ul", rows.map(({ task, depth }) => h("li", { key: task.id }, taskRow(task, fleet.status.now, depth)))),
      unseen > 0 && h("p.note.muted", `and ${count(unseen, "more live task")}`));
  });
}

export function taskRow(task, now, depth = 0) {
  const minutes = isLive(task) ? 0 : Math.floor((now - task.ended_at) / 60_000);
  const said = joined(minutes > 0 && `${duration(minutes * 60_000)} ago`, remark(task));
  const who = task.member ?? task.subagent?.replace("@", "") ?? "board";
  const heldUp = task.waiting_on && task.waiting_on !== "children";
  const tone = heldUp ? "warn" : failed(task) ? "bad" : "muted";
  return h("a.task", { href: link(task.id), "--depth": Math.min(depth, 6), class: depth > 0 && "nested" },
    pill(task.state),
    h("span.what.clip", h("span.who", who), " ", h("bdi", title(task))),
    h("span.why.clip", { class: tone, title: said || null }, said),
    h("span.age.muted", age(task, now)),
    h("span.cost", task.usage.cost > 0 && dollars(task.usage.cost)));
}

// The meter is that of the limit which is nearest to being reached.
function budget(request) {
  const share = (name) => (request.limits[name] > 0 ? request[name] / request.limits[name] : 1);
  const limited = Object.keys(BUDGETS).filter((name) => isLimit(request.limits[name]));
  const [nearest] = limited.toSorted((a, b) => share(b) - share(a));
  const against = (name) => {
    const [format, unit] = BUDGETS[name];
    return `${format(request[name])} of ${format(request.limits[name])}${unit}`;
  };
  if (!nearest) return h("p.budget", h("strong", dollars(request.cost)));
  const used = Math.min(share(nearest), 1);
  const held = Math.min((request.reserved[nearest] ?? 0) / request.limits[nearest] || 0, 1 - used);
  return h("p.budget", { title: limited.map(against).join("\n") },
    h("span.meter", { class: request.exhausted ? "bad" : used >= 0.8 && "warn", "aria-hidden": "true" },
      h("i.used", { "--share": used }), h("i.held", { "--share": held })),
    nearest !== "cost" && h("span.muted", against(nearest)),
    h("span", h("strong", dollars(request.cost)),
      isLimit(request.limits.cost) && h("span.muted", ` of ${dollars(request.limits.cost)}`)));
}
