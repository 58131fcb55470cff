// One task, opened: its facts, prompt, result and children, and the buttons that steer it. The address names it.

import { call, taskPath } from "./api.js";
import { byId, h, render } from "./dom.js";
import { taskRow } from "./requests.js";
import { age, count, dollars, duration, isLive, joined, link, number, pill, remark, title } from "./words.js";

const PROMPT_CHARS = 16_000;
const TITLE_CHARS = 60; // more may not fit the heading
const YEAR_MS = 365 * 86_400_000; // a batch's step may wait for ever
const CHILDREN_SHOWN = 20;

const dialog = byId("task");
const message = byId("message");
let view = null; // replaced on each opening, so that a late reply about another task changes nothing
let now = Date.now();

export function refreshTask(time) {
  now = time;
  // A stopped task has its output and its usage only once its worker has let go.
  if (view && !view.loading && (!view.task || isLive(view.task) || view.task.worker || !view.output)) load(view);
}

function openFromAddress() {
  const id = new URLSearchParams(location.hash.slice(1)).get("task");
  view = id ? { id, children: [] } : null;
  if (!view) return dialog.close();
  message.reset();
  say("");
  draw();
  if (!dialog.open) dialog.showModal();
  load(view);
}

async function load(opened) {
  opened.loading = true;
  try {
    const task = await call("GET", taskPath(opened.id));
    opened.prompt ??= await call("GET", taskPath(opened.id, "/prompt"));
    opened.children = await call("GET", taskPath(opened.id, "/children", { limit: CHILDREN_SHOWN }));
    opened.output = isLive(task) ? null : await readOutput(opened, 0);
    Object.assign(opened, { task, failure: null });
  } catch (error) {
    opened.failure = error.message;
  }
  opened.loading = false;
  draw();
}

// Looking is not reading: the result is kept until its producer has had it.
const readOutput = ({ id, raw = false }, offset) => call("GET", taskPath(id, "/output", { offset, raw, peek: true }));

/** Runs what a button stands for, one at a time, and shows its refusal. */
function action(work) {
  return async (event) => {
    event.preventDefault();
    const opened = view;
    if (opened.busy) return;
    opened.busy = true;
    const outcome = await work(opened).then((text) => [text ?? ""], (error) => [error.message, "bad"]);
    opened.busy = false;
    if (opened === view) say(...outcome);
    draw();
  };
}

const say = (text, tone = "muted") => render(byId("task-status"), text && h("span", { class: tone }, text));

const showMore = action(async (opened) => {
  const page = await readOutput(opened, opened.output.next_offset);
  opened.output = { ...page, text: opened.output.text + page.text };
});

const switchRaw = action(async (opened) => {
  opened.output = await readOutput({ ...opened, raw: !opened.raw }, 0);
  opened.raw = !opened.raw;
});

const showWholePrompt = action(async (opened) => void (opened.wholePrompt = true));

function draw() {
  if (!view) return;
  const { task } = view;
  render(byId("task-title"), h("bdi", task ? title(task) : view.id));
  render(byId("task-facts"), view.failure && h("p.banner.bad", view.failure), task && facts(task));
  render(byId("task-texts"), task && texts(view));
  byId("task-actions").hidden = !task;
  if (!task) return;
  if (!isLive(task) && byId("task-stops").contains(document.activeElement)) byId("task-close").focus();
  byId("task-stops").hidden = !isLive(task);
  byId("interrupt").hidden = message.hidden = task.items !== null; // a batch has no conversation
  message.elements.text.placeholder = isLive(task) ? "Tell it something" : "A message wakes its session as a new task";
}

function facts(task) {
  const { usage, activity } = task;
  const left = task.expires_at - now;
  const rows = {
    Id: h("code", task.id),
    Description: task.description.length > TITLE_CHARS && task.description,
    Subagent: joined(task.subagent, task.model),
    Parent: task.nested && h("a", { href: link(task.parent) }, task.parent),
    Request: task.request,
    Team: joined(task.team, task.member),
    Submitted: joined(new Date(task.created_at).toLocaleString(), task.sync && "sync lane"),
    Priority: task.priority,
    Waited: duration((task.started_at ?? task.ended_at ?? now) - task.created_at),
    Expires: left > 0 && left < YEAR_MS && `in ${duration(left)}, unless it ${task.started_at ? "ends" : "starts"}`,
    Ran: task.started_at && joined(age(task, now), task.attempts > 1 && `attempt ${task.attempts}`, task.worker),
    Activity: activity?.steps && joined(count(activity.steps, "step"), count(activity.tool_calls, "tool call")),
    Spent: joined(dollars(usage.cost), `${number(usage.input_tokens)} tokens in`, `${number(usage.output_tokens)} out`),
  };
  return [
    h("p.state", pill(task.state), " ", h("span", remark(task))),
    h("dl", Object.entries(rows).map(([name, value]) => (value ? [h("dt", name), h("dd", value)] : null))),
  ];
}

function texts({ task, prompt, wholePrompt, output, raw, children }) {
  const button = (onclick, label) => h("button", { type: "button", onclick }, label);
  const cut = !wholePrompt && prompt.length > PROMPT_CHARS;
  return [
    output?.total_chars > 0 && h("section.result",
      h("header",
        h("h3", task.error ? "Partial output" : raw ? "Whole output" : "Result"),
        output.had_fence && button(switchRaw, raw ? "Show the result" : "Show the whole output")),
      h("pre", output.text),
      output.next_offset !== null &&
        button(showMore, `Show more (${number(output.total_chars - output.next_offset)} characters left)`)),
    h("section.prompt",
      h("header", h("h3", task.items ? "Stages" : "Prompt")),
      h("pre", cut ? prompt.slice(0, PROMPT_CHARS) : prompt),
      cut && button(showWholePrompt, "Show all")),
    children.length > 0 && h("section.children",
      h("header", h("h3", children.length < CHILDREN_SHOWN ? "Children" : "Latest children")),
      h("ul", children.map((child) => h("li", { key: child.id }, taskRow(child, now))))),
  ];
}

function stopWith(method, part) {
  return action(async (opened) => {
    await call(method, taskPath(opened.id, part));
    await load(opened);
  });
}

byId("cancel").onclick = stopWith("DELETE", "");
byId("interrupt").onclick = stopWith("POST", "/interrupt");
message.onsubmit = action(async (opened) => {
  const receiver = await call("POST", taskPath(opened.id, "/messages"), { text: message.elements.text.value });
  if (opened === view) message.reset();
  if (receiver.id === opened.id) return "Sent. It is read at the task's next step.";
  return ["Sent to the session's next task: ", h("a", { href: link(receiver.id) }, receiver.id)];
});

byId("task-close").onclick = () => dialog.close();
dialog.onclose = () => {
  if (dialog.open) return; // it has been opened again since
  if (view) history.replaceState(null, "", location.pathname);
  view = null;
};
byId("find").onsubmit = (event) => {
  event.preventDefault();
  location.hash = link(event.target.elements.task.value.trim());
};
addEventListener("hashchange", openFromAddress);
openFromAddress();
