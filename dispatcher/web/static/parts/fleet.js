// Draws the fleet's state for several views: its warnings, each model's slots and queue, and why tasks wait.

import { Button, act, useArmed } from "../lib/actions.js";
import { a, h, link, taskLink, tenantLink } from "../lib/dom.js";
import { feed, query, useRead } from "../lib/server.js";
import { count, duration, isLimit, joined, moment, number, outOf, subagentName } from "../lib/words.js";
import { card, meter, pill } from "./basics.js";

// The warnings above every view: what keeps the whole fleet, or a whole model, from working.

export function warnings({ status }) {
  const spent = (period, key) =>
    period.exhausted &&
    banner(
      "bad",
      "The fleet's budget is spent.",
      `${period.exhausted}. It starts again on ${moment(period.resets_at)}.`,
      a(link("settings", { key }), "Raise it"),
    );
  return [
    pause(status),
    status.workers.length === 0 &&
      banner("bad", "No worker is alive.", ["Nothing runs until ", h("code", "dispatcher worker"), " is started."]),
    status.pools.map(
      ({ model, outage }) =>
        outage &&
        banner("bad", `${model} is down.`, `It ${outage.reason}. Its tasks wait, and use up no retries.`, toModels()),
    ),
    spent(status.month, "maxCostPerMonth") || spent(status.day, "maxCostPerDay"),
    status.unserved.map(
      ({ subagent, waiting, reason }) =>
        waiting > 0 &&
        banner(
          "bad",
          `No live worker can run ${subagentName(subagent)}:`,
          `${reason}.`,
          a(link("tasks", { subagent, waiting_on: "no_worker" }), count(waiting, "task")),
        ),
    ),
  ];
}

function pause(status) {
  const models = status.pools.filter((pool) => pool.paused).map((pool) => pool.model);
  if (isAllPaused(status)) {
    const resume = h(PauseButton, { paused: true });
    return banner("warn", "The fleet is paused.", "Nothing starts, and nothing expires.", resume);
  }
  return (
    models.length > 0 &&
    banner("warn", `Paused: ${models.join(", ")}.`, "Nothing starts there, and nothing expires.", toModels())
  );
}

const toModels = () => a(link("models"), "Models");

const banner = (tone, headline, text, action) =>
  h("div.banner.spread", { class: tone }, h("p", h("strong", headline), " ", text), h("span", action));

// One model's slots and queue, and the button that pauses it.

const MOST_CELLS = 32;

export const isAllPaused = ({ pools }) => pools.length > 0 && pools.every((pool) => pool.paused);

/** Draws the button that pauses or resumes `model`, or with no model the whole fleet. */
export function PauseButton({ model = null, paused }) {
  const what = model ?? "the whole fleet";
  const text = "No task or model call starts until you resume. New tasks are accepted, and nothing expires.";
  const action = () =>
    act({
      ask: !paused && { title: `Pause ${what}?`, text, action: "Pause" },
      async send(request) {
        await request("POST", paused ? "api/resume" : "api/pause", { model });
        return `${paused ? "Resumed" : "Paused"} ${what}.`;
      },
    });
  // Resume appears where Pause stood and asks no question, so at first it takes no click.
  const disabled = !useArmed(paused) && paused;
  return h(Button, { action, disabled, class: paused && "primary" }, paused ? "Resume" : "Pause", !model && " all");
}

export function health(pool) {
  if (pool.outage) return pill("error", pool.paused ? "down and paused" : "down");
  if (pool.paused) return pill("waiting", "paused");
  if (pool.paused_ms > 0) return pill("waiting", `rate limited for ${duration(pool.paused_ms)}`);
  if (pool.failing > 0) return pill("waiting", "calls failing");
  return null;
}

export function queue(pool) {
  return h(
    "span",
    { class: pool.waiting > 0 && "warn" },
    pool.waiting > 0 ? `${number(pool.waiting)} in the queue` : "Queue empty",
  );
}

export const slotsInUse = (pool) => outOf(pool.active, pool.max_concurrent);

const SLOT_KINDS = { busy: "background", free: "free", reserved: "kept for the sync lane", sync: "sync lane" };

// Background slots fill from the left, and the sync lane from its reserve on the right.
export function slots(pool, { legend = false } = {}) {
  if (!isLimit(pool.max_concurrent)) return null;
  const size = Math.max(pool.max_concurrent, pool.active);
  const sync = pool.active - pool.background;
  const reserved = Math.min(Math.max(pool.sync_reserved - sync, 0), size - pool.active);
  const runs = Object.entries({ busy: pool.background, free: size - pool.active - reserved, reserved, sync }).filter(
    ([, length]) => length > 0,
  );
  const cell = (kind, share) => h("i", { class: kind, style: { "--share": share } });
  const words = ([kind, length]) => `${number(length)} ${SLOT_KINDS[kind]}`;
  return [
    h(
      "div.slots",
      { role: "img", "aria-label": runs.map(words).join(", ") },
      runs.flatMap(([kind, length]) =>
        size > MOST_CELLS ? cell(kind, length) : Array.from({ length }, () => cell(kind, 1)),
      ),
    ),
    legend &&
      h(
        "p.legend",
        { "aria-hidden": "true" },
        runs.map((run) => h("span", cell(run[0], 1), words(run))),
      ),
  ];
}

// The batches that `map --by` has at providers.

const BATCHES_SHOWN = 8;

export function providerBatches(all, now) {
  const batches = all.filter((batch) => batch.state !== "collected");
  const row = ({ name, task_id, model, state, lines, done, since, cancel_at, provider_id, trouble }) =>
    h(
      "li.gauge",
      { key: name },
      h(
        "p.spread",
        h("a.clip", { href: taskLink(task_id) }, model),
        pill(state === "sent" ? "running" : "waiting", state),
      ),
      meter(done / lines || 0, 0, "share"),
      h(
        "p.small.muted",
        joined(
          done === null ? count(lines, "call") : `${outOf(done, lines)} calls done`,
          `for ${duration(now - since)}`,
          cancel_at > now && `the rest goes another way in ${duration(cancel_at - now)}`,
          provider_id,
        ),
      ),
      trouble && h("p.small.bad", trouble),
    );
  const aside = batches.length > BATCHES_SHOWN && h("span.muted", `${BATCHES_SHOWN} of ${number(batches.length)}`);
  return (
    batches.length > 0 && card("Batches at providers", aside, h("ul.list", batches.slice(0, BATCHES_SHOWN).map(row)))
  );
}

// Why tasks wait. Each reason has a label, a sentence that explains it, and advice on how to end the wait.

const raise =
  (...names) =>
  (model) => {
    const valueOf = (key) => feed.get().settings.settings[key]?.value ?? null;
    const links = names.flatMap((name) => {
      const isOwn = valueOf(`models.${model}.${name}`) !== null; // a model's own limit wins over the general one
      const key = isOwn ? `models.${model}.${name}` : name;
      const setting = a(link("settings", { key }), name);
      return isLimit(valueOf(key)) ? [[isOwn && "the model's ", setting, ` (${number(valueOf(key))})`]] : [];
    });
    const isAuto = feed.get().fleet.status.pools.some((pool) => pool.model === model && pool.auto);
    if (isAuto && names[0] === "maxConcurrent")
      return "Its limit is auto, and rises for as long as the provider allows.";
    return links.length > 0 && ["Raise ", links.map((each, index) => [index > 0 && " or ", each]), "."];
  };
const see = (view, text) => () => [a(link(view), text), "."];
const ofTenants = (reason, text) => (model, task) =>
  task ? task.tenant && [a(tenantLink(task.tenant), text), "."] : h(TenantsThatWait, { reason, model });
const run = (text, command) => () => [`${text} `, h("code", command), "."];

const REASONS = {
  model_full: ["model full", "Every slot that it may use on its model is taken.", raise("maxConcurrent")],
  parent_cap: ["parent at its cap", "Its parent holds as many slots as one parent may.", raise("maxActivePerParent")],
  tenant_cap: [
    "tenant at its cap",
    "Its tenant holds as many slots as it may.",
    ofTenants("tenant_cap", "Raise the tenant's cap"),
  ],
  tenant_budget: [
    "period's budget spent",
    "A daily or monthly budget is spent.",
    ofTenants("tenant_budget", "See the tenant's limits"),
  ],
  team_cap: ["team at its cap", "As many members of its team are working as may.", raise("maxConcurrentMembers")],
  member: ["no idle member", "Every member of its team is busy."],
  dependency: ["dependency", "A task that it comes after has not completed."],
  session: ["session busy", "An earlier task of its conversation has not ended."],
  key: ["key busy", "Another task with its key has not ended."],
  children: ["waits for its children", "It waits for other tasks, and holds no slot meanwhile."],
  budget: [
    "budget reserved by others",
    "Other calls have reserved what is left of its budget, and have yet to settle.",
  ],
  cache: ["cache", "Another call is putting the prompt that they share in the provider's cache."],
  provider_pause: ["provider pause", "The provider answered 429, so calls to the model wait as long as it asked."],
  provider_down: [
    "provider down",
    "Calls to its model keep failing. One at a time tests it.",
    see("models", "See the model"),
  ],
  rate_limit: [
    "rate limit",
    "The model's allowance for this minute is used.",
    raise("requestsPerMinute", "tokensPerMinute"),
  ],
  paused: ["paused", "An operator has paused its model.", see("models", "Resume the model")],
  provider_batch: ["provider's batch", "Its call goes in a batch at the provider, which is cheaper and slower."],
  delay: ["delayed", "It was submitted with a delay that has not passed."],
  retry: ["backing off", "An attempt failed, and it waits before the next."],
  sleep: ["sleeping", "Its handler has called ctx.sleep, and runs again at its time."],
  approval: ["needs a person", "It waits for an approval or an answer.", see("approvals", "Answer it")],
  worker: ["workers busy", "It has a slot, and every worker is full.", run("Add a worker, or raise", "--max-jobs")],
  no_worker: ["no live worker", "No live worker can run it.", run("See what is lacking with", "dispatcher doctor")],
};

const TENANTS_NAMED = 5;

function TenantsThatWait({ reason, model }) {
  const version = Math.floor(feed.use().fleet.status.now / 5000);
  const tasks = useRead(query("api/waiters", { reason, model }), version).data ?? [];
  const names = [...new Set(tasks.map((task) => task.tenant))].filter(Boolean);
  const links = names
    .slice(0, TENANTS_NAMED)
    .map((name, index) => [index > 0 && ", ", a(tenantLink(name), h("bdi", name))]);
  return names.length > 0 && ["See the limits of ", links, names.length > TENANTS_NAMED ? " and others." : "."];
}

export const reasonLabel = (reason) => REASONS[reason]?.[0] ?? reason;

/** Explains a reason, for one `task` or else for all that wait on the model. */
export function reasonInWords(reason, model, task) {
  const [, words, advice] = REASONS[reason] ?? [];
  return [words, " ", advice?.(model, task)];
}

// These reasons change while the task's record stays the same, so a list cannot be filtered by them.
const IN_QUEUE = new Set(["model_full", "parent_cap", "tenant_cap", "paused", "provider_down", "worker"]);

/** Draws how many tasks wait for one reason, and the advice. `where` names the model, if the view does not. */
export function waiters({ reason, model, count }, where = null) {
  const isUnstored = IN_QUEUE.has(reason) || (reason === "no_worker" && !model);
  const href = isUnstored ? link("waiting", { reason, model }) : link("tasks", { waiting_on: reason, model });
  return [
    h(
      "p.spread",
      h("span.clip", h("strong", reasonLabel(reason)), " ", h("span.muted", where)),
      h("a.warn", { href }, h("strong", number(count))),
    ),
    h("p.small.muted", reasonInWords(reason, model)),
  ];
}
