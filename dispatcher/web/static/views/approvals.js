// Shows the tool calls and questions that wait for a person, and takes the answers.

import { useMemo, useRef, useState } from "preact/hooks";
import { Button, act, useArmed, useSubmit } from "../lib/actions.js";
import { a, h, link, requestLink, taskLink, tenantLink } from "../lib/dom.js";
import { feed, query, taskPath, useNow, useRead } from "../lib/server.js";
import { ago, count, duration, joined, number, subagentName } from "../lib/words.js";
import { Rows, empty, facts, heading, loaded, pager, pill, visible } from "../parts/basics.js";

const PAGE_ROWS = 50;

export function Approvals({ params }) {
  const total = feed.use().fleet.approvals;
  const offset = Number(params.offset ?? 0);
  const read = useRead(query("api/approvals", { limit: PAGE_ROWS, offset }));
  const range =
    offset < total && `${number(offset + 1)} to ${number(Math.min(offset + PAGE_ROWS, total))} of ${number(total)}`;
  const whenEmpty = h(
    "div.card",
    total > 0
      ? empty("None is left on this page")
      : empty("Nothing waits for a person", h("p", "A tool under permission.ask, or a handler's ctx.ask, shows here.")),
  );
  const row = (approval, isGone) => h(Approval, { approval, isGone });
  return [
    heading(
      "Approvals and questions",
      joined(total > PAGE_ROWS && range, "Oldest first. None holds a slot meanwhile."),
    ),
    loaded(read, (items) => h(Rows, { key: offset, class: "stack approvals", items, id: keyOf, row, whenEmpty })),
    pager(offset, PAGE_ROWS, offset + PAGE_ROWS < total, (to) => link("approvals", { offset: to })),
  ];
}

/** Draws what one task waits for. While the user is at the card it stays, even once the task asks something else. */
export function OpenApproval({ task: { approval } }) {
  const [shown, showAnew] = useState(0);
  const showNext = approval && (() => showAnew(shown + 1));
  const row = (each, isGone) => h(Approval, { approval: each, isGone, showNext });
  return h(Rows, { key: shown, class: "approvals", items: approval ? [approval] : [], id: keyOf, row });
}

const keyOf = (approval) => `${approval.asked_at} ${approval.number} ${approval.task_id}`;

const FATES = {
  approved: ["completed", "approved"],
  answered: ["completed", "answered"],
  denied: ["error", "denied"],
  timed_out: ["timeout", "expired"],
  withdrawn: ["cancelled", "withdrawn by its task"],
};

function Approval({ approval, isGone, showNext }) {
  const { task_id, tool, subagent, request, asked_at, expires_at, number } = approval;
  const now = useNow();
  const task = useRead(taskPath(task_id), "once").data;
  const decision = useRead(isGone ? taskPath(task_id, "/decision", { number }) : null, "once").data;
  const isArmed = useArmed();
  const times = joined(`asked ${ago(asked_at, now)}`, !isGone && `expires in ${duration(expires_at - now)}`);
  return h(
    "section.card.approval",
    { "aria-label": tool ? `Approval of ${tool}` : "Question" },
    h(
      "header",
      h("h2", a(taskLink(task_id), subagentName(subagent)), tool ? [" wants to call ", h("code", tool)] : " asks"),
      h("p.small.muted", times),
    ),
    h(
      "div.padded.asked",
      h(
        "div",
        approval.may_have_run &&
          h("p.banner.warn", "It was approved once, and then its worker was lost. It may have run already."),
        tool ? h(Arguments, { json: approval.arguments }) : h("div.arguments", wholeText(approval.question)),
      ),
      h(
        "div.small.context",
        facts({
          Tenant: task?.tenant && a(tenantLink(task.tenant), h("bdi", task.tenant)),
          Request: a(requestLink(request), h("bdi", request)),
          Task: task?.description && h("bdi.clamp", task.description),
          Prompt: task?.prompt && h("a.clamp", { href: taskLink(task_id) }, h("bdi", task.prompt)),
        }),
      ),
    ),
    h(tool ? Decision : Answer, { approval, disabled: isGone || !isArmed }),
    FATES[decision?.state] &&
      h(
        "p.padded.fate",
        pill(...FATES[decision.state]),
        h("bdi.text", decision.text),
        showNext && h("button.link", { onClick: showNext }, "Show what it asks now"),
      ),
  );
}

// A call's arguments. A person must see all that they approve, exactly as the tool will get it.

const MOST_VALUES = 2000;
const LONG_LINES = 8;
const LONG_CHARS = 600;
const JSON_VALUE = /"[^"\\]*(?:\\.[^"\\]*)*"|[^\s,:{}[\]"]+/g;

function Arguments({ json }) {
  const [isRaw, setRaw] = useState(false);
  const laidOut = useMemo(() => layOut(json), [json]);
  return [
    h("div.arguments", (!isRaw && laidOut) || wholeText(json)),
    laidOut && h("button.link.small", { onClick: () => setRaw(!isRaw) }, isRaw ? "Lay out" : "Show as JSON"),
  ];
}

/** Returns null for what is too large to lay out, or is not JSON. */
function layOut(json) {
  // Each key and value becomes a string with a letter for its type. So no number is rounded, and no key moves.
  let values = 0;
  const tag = (token) => (++values && token[0] === '"' ? `"s${token.slice(1)}` : `"n${token}"`);
  try {
    const tagged = json.replace(JSON_VALUE, tag);
    return values > MOST_VALUES ? null : drawValue(JSON.parse(tagged));
  } catch {
    return null;
  }
}

function drawValue(value) {
  const literal = (text) => h("code.literal", text);
  if (typeof value === "string") {
    return value[0] === "s" && value.length > 1 ? wholeText(value.slice(1)) : literal(value.slice(1) || '""');
  }
  const isList = Array.isArray(value);
  const row = ([key, each]) => h("div", h("dt", isList ? "•" : visible(key.slice(1))), h("dd", drawValue(each)));
  return Object.keys(value).length > 0 ? h("dl.facts", Object.entries(value).map(row)) : literal(isList ? "[]" : "{}");
}

function wholeText(text) {
  const lines = text.split("\n").length;
  if (lines <= LONG_LINES && text.length <= LONG_CHARS) return h("pre", visible(text));
  return [
    h("pre.long", { tabindex: 0 }, visible(text)),
    h("p.small.warn", `${count(lines, "line")}, ${count(text.length, "character")}: scroll to read it all.`),
  ];
}

// Deciding. The number names this one request, so neither a late click nor a repeat can decide a later one.

function decide({ task_id, number, asked_at }, verb, fields, done) {
  return act({
    seen: { state: "open", text: null, asked_at },
    send: (request) =>
      request("POST", taskPath(task_id, `/${verb}`), { number, ...fields, seen: true }).then(() => done),
    explain({ now }) {
      if (!now) return;
      const fate = FATES[now.state ?? { answer: "answered", deny: "denied" }[verb]]?.[1] ?? "decided";
      return `Nothing was sent: it was already ${fate}${now.text ? `, with “${now.text.slice(0, 200)}”` : ""}.`;
    },
  });
}

function Decision({ approval, disabled }) {
  const reason = useRef();
  const deny = () => decide(approval, "deny", { reason: reason.current.value }, "Denied.");
  return h(
    "div.padded.compose",
    h("input", {
      ref: reason,
      type: "text",
      "aria-label": "Reason",
      placeholder: "If you deny it: why, for the model",
    }),
    h(Button, { class: "danger", disabled, action: deny }, "Deny"),
    h(Button, { class: "primary", disabled, action: () => decide(approval, "approve", {}, "Approved.") }, "Approve"),
  );
}

function Answer({ approval, disabled }) {
  const [busy, onSubmit] = useSubmit((form) =>
    decide(approval, "answer", { text: form.elements.text.value }, "Answered."),
  );
  return h(
    "form.padded.compose",
    { onSubmit },
    h("textarea", { name: "text", rows: 1, "aria-label": "Your answer", placeholder: "Your answer", required: true }),
    h(Button, { disabled, action: () => decide(approval, "deny", { reason: "" }, "Left unanswered.") }, "Decline"),
    h("button.primary", { disabled, "aria-busy": busy }, "Answer"),
  );
}
