// Shows the list of requests, one request, and a request's spend against its limits.

import { useRef } from "preact/hooks";
import { Button, act, say, useSubmit, valuesOf } from "../lib/actions.js";
import { a, h, link, requestLink } from "../lib/dom.js";
import { pathOf, query, useRead } from "../lib/server.js";
import {
  compact,
  costOf,
  count,
  dollars,
  given,
  isLimit,
  number,
  plusUnconfirmed,
  savings,
  stateName,
  subagentName,
} from "../lib/words.js";
import { eraseButton, releaseButton } from "../parts/accounts.js";
import { Rows, card, empty, heading, listBar, loaded, meter, pager, pill } from "../parts/basics.js";
import { RetryAll, Tree } from "../parts/tasks.js";
import { FailuresIn } from "./failures.js";

// Every request, in pages: the live ones by name, all by their last activity, the costliest, or those of a search.

const PAGE_ROWS = 50;
const NONE = { live: "No request is live", all: "No requests", costliest: "No request has cost anything" };

export function Requests({ params: { search, show = search ? null : "live", offset: from = 0 } }) {
  const offset = Number(from);
  const which = search ? { search } : { live: show === "live", order: show === "costliest" ? "cost" : null, offset };
  const read = useRead(query("api/requests", { ...which, limit: PAGE_ROWS + 1 }));
  const tab = (name, tally) => [link("requests", { show: name }), name === show, tally !== undefined && number(tally)];
  return [
    heading("Requests", "A request is a producer's parent id with all the tasks below it. They share a budget."),
    h(
      "section.card",
      { "aria-label": "Requests" },
      listBar(
        { live: tab("live", read.data?.live), all: tab("all", read.data?.total), costliest: tab("costliest") },
        { search, label: "Id begins with", at: (text) => link("requests", { search: text }) },
      ),
      loaded(read, ({ requests }) => [
        h(Rows, {
          key: read.path,
          class: "table",
          items: requests.slice(0, PAGE_ROWS),
          id: (request) => request.parent,
          row,
          whenEmpty: empty(NONE[show] ?? "No request's id begins so"),
        }),
        search
          ? requests.length > PAGE_ROWS &&
            h("footer.pager.muted", `These are the first ${PAGE_ROWS}. Type more of the id.`)
          : pager(offset, PAGE_ROWS, requests.length > PAGE_ROWS, (to) => link("requests", { show, offset: to })),
      ]),
    ),
  ];
}

function requestState(request) {
  if (request.closed) return pill("error", "closed");
  if (request.exhausted) return pill("error", "spent");
  return request.live_tasks > 0 ? pill("running", "live") : pill("idle");
}

function row(request) {
  return h(
    "a.request-row",
    { href: requestLink(request.parent) },
    requestState(request),
    h("strong.clip", h("bdi", request.parent)),
    h("span.muted", request.live_tasks > 0 && count(request.live_tasks, "live task")),
    h("span.bad", request.failed_tasks > 0 && `${number(request.failed_tasks)} failed`),
    budget(request),
  );
}

// One request: its tree, its failures and its spend, with top up and stop.

export function Request({ id }) {
  // Any id has an account, which is empty until it is used.
  const found = useRead(query("api/requests", { search: id, limit: 1 }));
  const notFound = () =>
    h("div.card", empty("Not found", h("p", "There is no request ", h("bdi", id), ". It may have expired.")));
  return loaded(found, ({ requests }) => (requests[0]?.parent === id ? h(KnownRequest, { id }) : notFound()));
}

function KnownRequest({ id }) {
  const scope = { request: id };
  const usage = useRead(pathOf("usage", id));
  const counts = useRead(query("api/counts", scope)).data;
  return loaded(usage, (request) => [
    heading(
      [h("bdi", id), " ", requestState(request)],
      counts && tallies(counts, scope),
      request.failed_tasks > 0 && h(RetryAll, { filter: scope, label: `Retry ${number(request.failed_tasks)} failed` }),
      (request.live_tasks > 0 || !request.closed) &&
        h(Button, { class: "danger", action: () => stop(request) }, "Stop request"),
      eraseButton("parent", id, link("requests")),
    ),
    request.closed &&
      h(
        "div.banner.bad.spread",
        h("p", h("strong", "It is closed."), " Every new task, child and retry is refused."),
        h(Button, { action: () => reopen(id) }, "Open it again"),
      ),
    request.exhausted &&
      h(
        "p.banner.bad",
        h("strong", "Its budget is spent."),
        ` ${request.exhausted}. Top it up, and then retry what failed.`,
      ),
    h(
      "div.columns",
      h(
        "div.stack",
        request.failed_tasks > 0 && h(FailuresIn, { name: "Failures", scope }),
        card(
          "Tasks",
          a(link("tasks", scope), "List and filter"),
          h("div.tree", h(Tree, { filter: { parent: id }, whenEmpty: empty("No task is stored under this id") })),
        ),
      ),
      h(
        "div.stack",
        card("Budget", null, h(Budget, { request })),
        spend("By subagent", request.by_subagent, subagentName),
        spend("By model", request.by_model),
      ),
    ),
  ]);
}

function tallies({ total, by_state }, scope) {
  const tally = ([state, tasks]) => [
    " · ",
    a(link("tasks", { ...scope, state }), `${number(tasks)} ${stateName(state)}`),
  ];
  return [`A request with ${count(total, "stored task")}`, Object.entries(by_state).map(tally)];
}

const limitsPath = (parent) => pathOf("usage", parent, "/limits");

function stop({ parent, live_tasks, closed }) {
  const close = {
    type: "checkbox",
    name: "close",
    defaultChecked: true,
    label: "Close it to new work, until it is opened again",
  };
  return act({
    ask: {
      title: `Stop the request and its ${count(live_tasks, "live task")}?`,
      scope: { Request: parent },
      text: "They are cancelled at once, with any that it has gained since.",
      fields: closed ? [] : [close],
      action: "Stop it",
      danger: true,
    },
    async send(request, { close }) {
      if (close) await request("PUT", limitsPath(parent), { closed: true });
      await request("DELETE", pathOf("requests", parent));
      if (close || closed) return "The request is stopped, and takes no new work.";
      return { warning: "Its tasks are cancelled. It still takes new ones, and can spend on them." };
    },
  });
}

const reopen = (parent) =>
  act({
    send: (request) => request("PUT", limitsPath(parent), { closed: false }).then(() => "It takes new work again."),
  });

function Budget({ request }) {
  const [busy, onSubmit] = useSubmit(topUp);
  const seen = useRef(null); // the limits when the typing began

  async function topUp(form) {
    const limits = given(valuesOf(form));
    if (Object.keys(limits).length === 0) return say("Type a new limit first.", "warn");
    const error = await act({
      seen: Object.fromEntries(Object.keys(limits).map((name) => [name, (seen.current ?? request.limits)[name]])),
      async send(call) {
        await call("PUT", limitsPath(request.parent), { ...limits, seen: true });
        form.reset();
        seen.current = null;
        return "The new limits apply.";
      },
    });
    if (error?.now) seen.current = { ...seen.current, ...error.now };
  }

  const row = ([name, amount]) =>
    h(
      "div.amount",
      { key: name },
      h("p.spread", h("label", { for: `limit-${name}` }, amount.name), h("span", against(request, name))),
      h("input", { id: `limit-${name}`, name, type: "text", inputmode: "decimal", placeholder: "New limit" }),
      isLimit(request.limits[name]) && meterOf(request, name),
    );
  const { reserved, unconfirmed } = request;
  return h(
    "form.padded",
    { autocomplete: "off", onSubmit, onInput: () => (seen.current ??= request.limits) },
    Object.entries(AMOUNTS).map(row),
    h(
      "div.small.remarks",
      reserved.cost > 0 && h("p.muted", `Calls in flight have reserved ${dollars(reserved.cost)} more.`),
      unconfirmed.cost > 0 &&
        h(
          "p.warn",
          `Calls that reported no usage may have cost ${dollars(unconfirmed.cost)} more. `,
          releaseButton(unconfirmed.cost, { parent: request.parent }),
        ),
      savings(request.saved) && h("p.good", `Saved ${savings(request.saved)}.`),
    ),
    h(
      "p.spread",
      h("span.small.muted", "A new limit replaces the old one."),
      h("button", { "aria-busy": busy }, "Top up"),
    ),
  );
}

function spend(name, amounts, label = String) {
  const rows = Object.entries(amounts).sort(([, one], [, other]) => other.cost - one.cost);
  return (
    rows.length > 0 &&
    card(
      name,
      null,
      h(
        "table.figures",
        h(
          "thead",
          h(
            "tr",
            h("td"),
            ["Tokens in", "Out", "Cost"].map((column) => h("th", column)),
          ),
        ),
        h(
          "tbody",
          rows.map(([key, used]) => [
            h(
              "tr",
              h("th", { scope: "row" }, label(key)),
              h("td", compact(used.input_tokens)),
              h("td", compact(used.output_tokens)),
              h("td", costOf({ ...used, unconfirmed_cost: 0 })),
            ),
            used.unconfirmed_cost > 0 &&
              h("tr", h("td.small.warn", { colspan: 4 }, plusUnconfirmed(used.unconfirmed_cost))),
          ]),
        ),
      ),
    )
  );
}

// A request's spend against its limits. The overview shows it too.

const AMOUNTS = {
  cost: { name: "Cost (USD)", write: dollars, unit: "" },
  input_tokens: { name: "Input tokens", write: compact, unit: " tokens in" },
  output_tokens: { name: "Output tokens", write: compact, unit: " tokens out" },
  sessions: { name: "Sessions", write: number, unit: " sessions" },
};

const share = (request, name) => (request.limits[name] > 0 ? request[name] / request.limits[name] : 1);

/** Draws what the request has used of one amount, and its limit. */
function against(request, name) {
  const [used, limit, { write }] = [request[name], request.limits[name], AMOUNTS[name]];
  const spent = name === "cost" ? costOf({ ...request, unconfirmed: null }, limit ?? used) : write(used, limit ?? used);
  return [h("strong", spent), isLimit(limit) && h("span.muted", ` of ${write(limit, used)}`)];
}

/** Draws the bar of one limit. Its pale part is what calls in flight have reserved, and what is unconfirmed. */
function meterOf(request, name) {
  const reserved = ((request.reserved[name] ?? 0) + (request.unconfirmed[name] ?? 0)) / request.limits[name] || 0;
  return meter(share(request, name), reserved, request.exhausted && name === nearest(request) ? "bad" : undefined);
}

/** Names the limit that the request has used most of, if it has any limit. */
function nearest(request) {
  const limited = Object.keys(AMOUNTS).filter((name) => isLimit(request.limits[name]));
  return limited.toSorted((a, b) => share(request, b) - share(request, a))[0];
}

/** Draws a request's spend in one line, with the bar of the limit that is nearest to being reached. */
export function budget(request) {
  const name = nearest(request);
  return h(
    "span.budget",
    request.unconfirmed.cost > 0 && h("span.small.warn", `${dollars(request.unconfirmed.cost)} unconfirmed`),
    name && meterOf(request, name),
    name && name !== "cost" && h("span.muted", against(request, name), AMOUNTS[name].unit),
    h("span", against(request, "cost")),
  );
}
