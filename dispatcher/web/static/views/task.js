// Shows one task: why it waits or how it ended, what it has done, and the buttons that steer it.

import { useRef, useState } from "preact/hooks";
import { Button, act, say, useArmed, useSubmit } from "../lib/actions.js";
import { a, go, h, link, requestLink, taskLink, tenantLink } from "../lib/dom.js";
import { call, feed, newId, query, taskPath, useNow, useRead } from "../lib/server.js";
import { age, costOf, count, duration, isLive, joined, moment, number, subagentName, title } from "../lib/words.js";
import { eraseButton } from "../parts/accounts.js";
import { LongText, card, facts, heading, loaded, pill } from "../parts/basics.js";
import { providerBatches, reasonInWords, reasonLabel } from "../parts/fleet.js";
import { Changes, Progress } from "../parts/progress.js";
import { Tree, itemsDone, remark } from "../parts/tasks.js";
import { OpenApproval } from "./approvals.js";
import { FailuresIn } from "./failures.js";

const TITLE_CHARS = 100; // a longer description may not fit the heading, so the facts repeat it
const YEAR_MS = 365 * 86_400_000; // a later expiry is not shown: it means that the task may wait for ever

export function Task({ id }) {
  const now = useNow();
  return loaded(useRead(taskPath(id)), (task) => [
    heading(
      h("bdi", title(task)),
      [pill(task.state), " ", joined(subagentName(task.subagent), task.model)],
      buttons(task),
    ),
    // The box for a message stands above all that comes and grows, so that it stays under the user's hands.
    h(
      "div.columns.one-task",
      { class: isLive(task) && "live" },
      h(
        "div.stack",
        situation(task, now),
        h(OpenApproval, { task }),
        // A stopped task has its output only once its worker has let go.
        !isLive(task) && !task.worker && h(Output, { key: task.ended_at, task }),
        providerBatches(
          feed.get().fleet.status.provider_batches.filter((batch) => batch.task_id === task.id),
          now,
        ),
        task.changes && h(Changes, { task }),
        h(Progress, { task }),
        task.has_children && h(Children, { task }),
        h(Prompt, { task }),
      ),
      h(
        "div.stack",
        !task.items && h(Messages, { task }),
        card("Facts", null, h("div.padded", facts(factsOf(task, now)))),
      ),
    ),
  ]);
}

function buttons(task) {
  const live = isLive(task);
  const canRetry = !live && task.state !== "completed" && !task.retried_as;
  return [
    canRetry && h(RetryButton, { task }),
    live && !task.items && h(Button, { action: () => interrupt(task) }, "Interrupt"),
    (live || task.live_children > 0) &&
      h(Button, { class: "danger", action: () => cancel(task) }, live ? "Cancel task" : "Cancel its children"),
    eraseButton("task", task.id, link("tasks")),
  ];
}

// Retry appears where Cancel stood and asks no question, so at first it takes no click.
const RetryButton = ({ task }) =>
  h(Button, { class: "primary", disabled: !useArmed(), action: () => retry(task) }, "Retry");

function retry(task) {
  return act({
    async send(request) {
      const again = await request("POST", taskPath(task.id, "/retry"));
      go(taskLink(again.id));
      return again.items ? "The batch runs what it is missing again." : "Retried, as a new task.";
    },
  });
}

/** Returns `done` if the user's action ended the task. The task may have ended by itself just before. */
const outcome = (task, code, done) =>
  task.error?.code === code ? done : { warning: `It had already ended, as ${task.state}.` };

/** Asks before it stops a task. A batch that runs again keeps its ids, so the task is also known by its sequence. */
const stop = (task, ask, send) =>
  act({
    seen: { sequence: task.sequence },
    ask: { ...ask, scope: { Task: task.id, Doing: title(task).slice(0, TITLE_CHARS), Request: task.request } },
    send,
    explain: (error) => error.now && "It has been run again since you looked.",
  });

function interrupt(task) {
  const text = "Its turn stops, with its children. The conversation is kept, and a message wakes it.";
  return stop(task, { title: "Interrupt this task?", text, action: "Interrupt" }, async (request) =>
    outcome(await request("POST", taskPath(task.id, "/interrupt"), { seen: true }), "interrupted", "Interrupted."),
  );
}

function cancel(task) {
  const children = `${number(task.live_children)} live ${task.live_children === 1 ? "child" : "children"}`;
  const what = [isLive(task) && "this task", task.live_children > 0 && `its ${children}`].filter(Boolean).join(" and ");
  const text = "Everything below it stops too. A cancelled task can be retried.";
  return stop(task, { title: `Cancel ${what}?`, text, action: "Yes, cancel", danger: true }, async (request) => {
    const ended = await request("DELETE", taskPath(task.id), { seen: true });
    return isLive(task) ? outcome(ended, "cancelled", "Cancelled.") : "Its children are cancelled.";
  });
}

function situation(task, now) {
  const { error, waiting_on, retried_as, followed_by } = task;
  const [said, tone] = remark(task);
  const onward = (text, id) => id && h("p.banner", `${text} `, a(taskLink(id), id));
  return h(
    "div.situation.contents",
    error && h("p.banner.text", { class: tone }, h("strong", error.code), " ", error.message),
    waiting_on &&
      !task.approval &&
      h(
        "p.banner",
        { class: tone },
        h("strong", `Waiting: ${reasonLabel(waiting_on)}.`),
        " ",
        reasonInWords(waiting_on, task.model, task),
        task.due_at > now && ` That is in ${duration(task.due_at - now)}, on ${moment(task.due_at)}.`,
      ),
    isLive(task) &&
      task.last_error &&
      h("p.banner.warn.text", `Try ${task.retries} failed: ${task.last_error.message}`),
    isLive(task) && task.failed_calls > 0 && h("p.banner.warn", said),
    onward("It was retried as", retried_as),
    followed_by !== retried_as && onward("Its conversation goes on in", followed_by),
  );
}

function Children({ task }) {
  const scope = { child_of: task.id };
  const counts = useRead(query("api/counts", scope)).data;
  return [
    counts?.failed > 0 && h(FailuresIn, { name: task.items ? "Failed steps" : "Failed children", scope }),
    card(
      task.items ? "Steps" : "Children",
      counts && a(link("tasks", scope), `List all ${number(counts.total)}`),
      h("div.tree", h(Tree, { filter: scope })),
    ),
  ];
}

function factsOf(task, now) {
  const { usage, activity, items } = task;
  const left = task.expires_at - now;
  const other = (id) => id && a(taskLink(id), id);
  return {
    Id: h("code", task.id),
    Description: task.description.length > TITLE_CHARS && task.description,
    Request: a(requestLink(task.request), task.request),
    Parent: task.nested && other(task.parent),
    Tenant: task.tenant && a(tenantLink(task.tenant), task.tenant),
    Key: task.key && h("code", task.key),
    Team: joined(task.team, task.member),
    "Retry of": other(task.retry_of),
    Follows: task.follows !== task.retry_of && other(task.follows),
    After: task.after.length > 0 && task.after.map((id) => h("p", other(id))),
    Submitted: joined(moment(task.created_at), task.sync && "sync lane"),
    Priority: task.priority,
    Waited: duration((task.started_at ?? task.ended_at ?? now) - task.created_at),
    Expires:
      left > 0 &&
      left < YEAR_MS &&
      `in ${duration(left)} at the earliest, unless it ${task.started_at ? "ends" : "starts"}`,
    // A task that has not ended may have slept or waited for much of that time.
    [task.ended_at ? "Took" : "Since start"]:
      task.started_at && joined(age(task, now), task.attempts > 1 && `attempt ${task.attempts}`),
    Retries: task.retries > 0 && joined(task.retries, !isLive(task) && `the last after: ${task.last_error?.message}`),
    Worker: task.worker,
    Items: items && itemsDone(items),
    Activity: activity?.steps && joined(count(activity.steps, "step"), count(activity.tool_calls, "tool call")),
    "Answered by": task.answered_by !== task.model && task.answered_by,
    Tokens: !items && joined(`${number(usage.input_tokens)} in`, `${number(usage.output_tokens)} out`),
    Cost: !items && joined(costOf(usage), task.has_children && "without its children"),
  };
}

// A task's prompt and its output. Either can be megabytes, so each shows its start first.

function Prompt({ task }) {
  const read = useRead(taskPath(task.id, "/prompt"), task.sequence);
  return card(
    task.items ? "Stages" : "Prompt",
    null,
    h(
      "div.padded",
      loaded(read, (text) => h(LongText, { text })),
    ),
  );
}

function Output({ task }) {
  const [raw, setRaw] = useState(false);
  const [later, setLater] = useState({}); // the pages after the first, by the first page's path
  // `peek` keeps this read from starting the result's retention, so that its producer can still fetch it.
  const path = (offset) => taskPath(task.id, "/output", { offset, raw, peek: true });
  const read = useRead(path(0), task.sequence);
  if (read.data?.total_chars === 0) return null;

  const pages = [read.data, ...(later[read.path] ?? [])];
  const { next_offset, total_chars, had_fence } = pages.at(-1) ?? {};
  const showMore = () =>
    call("GET", path(next_offset)).then(
      (page) => setLater({ ...later, [read.path]: [...pages.slice(1), page] }),
      (error) => say(error.message, "bad"),
    );
  const switchRaw = () => setRaw(!raw);
  return card(
    task.error ? "Partial output" : raw ? "Whole output" : "Result",
    (had_fence || raw) && h("button.link", { onClick: switchRaw }, raw ? "Show the result" : "Show the whole output"),
    h(
      "div.padded",
      loaded(read, () => [
        h(
          "pre",
          pages.map((page) => page.text),
        ),
        next_offset !== null &&
          h(
            Button,
            { class: "link", action: showMore },
            `Show more (${number(total_chars - next_offset)} characters left)`,
          ),
      ]),
    ),
  );
}

// The messages that a task was sent, what became of each, and the form that sends one.

const FATES = {
  waiting: ["waiting", "not read yet"],
  read: ["completed", "read"],
  passed_on: ["running", "passed on"],
  undelivered: ["error", "never read"],
};

function Messages({ task }) {
  const messages = useRead(task.has_messages ? taskPath(task.id, "/messages") : null).data ?? [];
  // Waking a handler or a command would run it with the message in place of its prompt, which is not a retry.
  const kind = feed.get().settings.subagents.find((each) => each.id === task.subagent)?.kind ?? "agent";
  const canSend = isLive(task) || (kind === "agent" && task.subagent !== null);
  return (
    (canSend || messages.length > 0) &&
    card(
      "Messages",
      null,
      canSend && h(SendForm, { task }),
      h(
        "ul.list",
        messages
          .toReversed()
          .map(({ text, fate, task_id }) =>
            h(
              "li.sent",
              h("div", h(LongText, { text })),
              h("p", pill(...FATES[fate]), task_id && [" to ", a(taskLink(task_id), task_id)]),
            ),
          ),
      ),
    )
  );
}

function SendForm({ task }) {
  const [busy, onSubmit] = useSubmit((form) => send(form.elements.text));
  const message = useRef(null); // the same text keeps its id until it is known to be sent, so it arrives only once

  async function send(box) {
    if (message.current?.text !== box.value) message.current = { text: box.value, message_id: newId() };
    await act({
      async send(request) {
        const receiver = await request("POST", taskPath(task.id, "/messages"), { ...message.current, answers: false });
        if (box.value === message.current.text) box.value = "";
        message.current = null;
        if (receiver.id === task.id) return "Sent. The list of messages shows whether it is read.";
        return ["Sent to the conversation's next task: ", a(taskLink(receiver.id), receiver.id)];
      },
    });
  }

  const placeholder = isLive(task) ? "Tell it something" : "A message continues its conversation, as a new task";
  return h(
    "form.padded.compose",
    { onSubmit },
    h("textarea", { name: "text", rows: 2, "aria-label": "Message", placeholder, required: true }),
    h("button", { "aria-busy": busy }, "Send message"),
  );
}
