// Shows the failures that nobody has retried, grouped by cause.

import { a, h, link, taskLink } from "../lib/dom.js";
import { query, useNow, useRead } from "../lib/server.js";
import { ago, count, joined, number, subagentName, sum } from "../lib/words.js";
import { Rows, card, empty, heading, loaded } from "../parts/basics.js";
import { RetryAll } from "../parts/tasks.js";

export function Failures() {
  const read = useRead("api/failures");
  const total = sum(read.data ?? [], (cause) => cause.count);
  const whenEmpty = empty(
    "No failures",
    h("p", "A task that fails is listed here until it is retried, or is no longer kept."),
  );
  return [
    heading(
      "Failures",
      total > 0 && `${count(total, "task")} failed and ${total === 1 ? "has" : "have"} not been retried`,
      total > 0 && h(RetryAll, { filter: {}, label: `Retry all ${number(total)}`, class: "primary" }),
    ),
    h(
      "section.card",
      { "aria-label": "Failures" },
      loaded(read, (causes) => h(Causes, { causes, whenEmpty })),
    ),
  ];
}

/** Draws a card with the failures that match the filter `scope`, such as a request. */
export function FailuresIn({ name, scope }) {
  const causes = useRead(query("api/failures", scope)).data;
  return causes && card(name, null, h(Causes, { causes, scope }));
}

function Causes({ causes, scope = {}, whenEmpty = null }) {
  const now = useNow();
  function row({ code, exception, subagent, model, count: tasks, latest }) {
    const filter = { ...scope, state: "failed", code, exception, subagent, model };
    return h(
      "div.cause",
      h("a.figure", { href: link("tasks", filter), "aria-label": `List ${count(tasks, "task")}` }, number(tasks)),
      h(
        "div",
        h("p", h("strong", exception ?? code), " ", h("span.muted", joined(subagentName(subagent), model))),
        h("p.message.clamp", a(taskLink(latest.id), latest.error.message)),
        h(
          "p.small.muted",
          `${tasks > 1 ? "The newest" : "It"} failed ${ago(latest.ended_at, now)}, in `,
          h("bdi", latest.request),
        ),
      ),
      h(
        "div.buttons",
        h("a.button", { href: link("tasks", filter) }, "List"),
        h(RetryAll, { filter, label: `Retry ${number(tasks)}` }),
      ),
    );
  }
  return h(Rows, {
    class: "list",
    items: causes,
    id: (cause) => joined(cause.code, cause.exception, cause.subagent, cause.model),
    row,
    whenEmpty,
  });
}
