// Lists a model's queue, or the tasks that wait for a reason that the Tasks view cannot filter by.

import { useRef } from "preact/hooks";
import { Button, act } from "../lib/actions.js";
import { a, h, link } from "../lib/dom.js";
import { feed, query, useNow, useRead } from "../lib/server.js";
import { count, joined, number, sum } from "../lib/words.js";
import { Rows, empty, heading, loaded } from "../parts/basics.js";
import { reasonInWords, reasonLabel } from "../parts/fleet.js";
import { columnNames, taskRow } from "../parts/tasks.js";

export function Waiting({ params: { reason, model } }) {
  const { waiting, status } = feed.use().fleet;
  const now = useNow();
  const read = useRead(query("api/waiters", { reason, model }));
  const tasks = read.data ?? [];
  const total = reason
    ? sum(waiting, (wait) => (wait.reason === reason && (!model || wait.model === model) ? wait.count : 0))
    : (status.pools.find((pool) => pool.model === model)?.waiting ?? 0);
  const why = reason ? reasonLabel(reason) : "in the queue";
  const onScreen = useRef([]);
  function cancel() {
    const ids = onScreen.current.map((task) => task.id);
    return act({
      ask: {
        title: `Cancel the ${count(ids.length, "task")} listed?`,
        scope: { Waiting: why, Model: model },
        text: "They stop at once, with all their descendants, even if they have started since.",
        action: `Cancel ${count(ids.length, "task")}`,
        danger: true,
      },
      send: (request) => request("POST", "api/bulk/cancel-ids", { ids }).then(() => "They are cancelled."),
    });
  }
  return [
    heading(
      `Waiting: ${why}`,
      [joined(count(total, "task"), model), ". ", reason && reasonInWords(reason, model)],
      tasks.length > 0 && h(Button, { class: "danger", action: cancel }, `Cancel these ${number(tasks.length)}`),
    ),
    h(
      "section.card",
      { "aria-label": "Tasks" },
      loaded(read, () => [
        tasks.length > 0 && columnNames(),
        h(Rows, {
          key: read.path,
          class: "table",
          items: tasks,
          onScreen,
          whenEmpty: empty("None waits for that now"),
          row: (task) => taskRow(task, now, { wide: true }),
        }),
        tasks.length < total &&
          h(
            "footer.pager",
            h("span.muted", `${number(tasks.length)} of ${number(total)} are listed.`),
            a(link("tasks", { state: "pending", model }), "All waiting tasks"),
          ),
      ]),
    ),
  ];
}
