// Lists every stored task, in pages. The filters are in the address.

import { useLayoutEffect, useRef } from "preact/hooks";
import { Button, valuesOf } from "../lib/actions.js";
import { a, go, h, link } from "../lib/dom.js";
import { query, useNow, useRead } from "../lib/server.js";
import { count, dateOf, given, number, stateName, subagentName, sum } from "../lib/words.js";
import { Rows, empty, heading, loaded } from "../parts/basics.js";
import { FILTER_NAMES, cancelAll, columnNames, retryAll, taskRow } from "../parts/tasks.js";

const PAGE_ROWS = 50;
const LIVE = ["pending", "running", "parked"];
const TABS = ["", "live", ...LIVE, "failed", "completed", "error", "timeout", "cancelled"];
const MENUS = ["subagent", "model", "code"];
const TYPED = ["request", "tenant"];
const TIMES = ["since", "until"];
const FROM_LINKS = ["parent", "child_of", "waiting_on", "exception"];

function isIn(group, state) {
  if (state === "live") return LIVE.includes(group.state);
  return state === "failed" ? group.failed : !state || group.state === state;
}

export function Tasks({ params: { before, ...filter } }) {
  const { state, subagent, model, code, ...scope } = filter;
  // One count serves the tabs and the menus: each shows what choosing it would list.
  const counts = useRead(query("api/counts", scope));
  const page = useRead(query("api/tasks", { ...filter, before, limit: PAGE_ROWS + 1 }));
  // The buttons stay while a new filter is counted, since the click that applied it may be on one of them.
  const latest = useRef([]);
  const groups = (latest.current = counts.data?.groups ?? (counts.error ? [] : latest.current));
  const form = useRef();
  const matching = (wanted) =>
    groups.filter(
      (group) => isIn(group, wanted.state) && MENUS.every((name) => !wanted[name] || group[name] === wanted[name]),
    );
  const total = (wanted, only = () => true) => sum(matching(wanted).filter(only), (group) => group.count);
  const retriable = total(filter, (group) => (state === "cancelled" ? !group.retried : group.failed));
  const live = total(filter, (group) => isIn(group, "live"));

  /** Makes the boxes the filter, whether or not the user has pressed Enter, and returns it. */
  function applyForm() {
    const typed = valuesOf(form.current);
    for (const name of TIMES) {
      // While its year is being typed, a time is in the first centuries.
      const isNew = typed[name] !== localTime(filter[name]) && !typed[name].startsWith("0");
      typed[name] = isNew ? Date.parse(typed[name]) || null : filter[name];
    }
    const shown = given({ ...filter, ...typed });
    if (link("tasks", shown) !== link("tasks", filter)) go(link("tasks", shown));
    return shown;
  }

  return [
    heading(
      "Tasks",
      counts.data ? `${count(total(filter), "task")}, newest first` : "Counting…",
      retriable > 0 &&
        h(
          Button,
          { action: () => retryAll(applyForm()) },
          `Retry ${number(retriable)} ${state === "cancelled" ? state : "failed"}`,
        ),
      live > 0 && h(Button, { class: "danger", action: () => cancelAll(applyForm()) }, `Cancel ${number(live)} live`),
    ),
    h(
      "section.card",
      { "aria-label": "Tasks" },
      h(
        "nav.tabs",
        { "aria-label": "State" },
        TABS.map((tab) =>
          h(
            "a",
            {
              key: tab,
              href: link("tasks", { ...filter, state: tab }),
              "aria-current": tab === (state ?? "") && "true",
            },
            stateName(tab) || "all",
            " ",
            h("span.tally", counts.data && number(total({ ...filter, state: tab }))),
          ),
        ),
      ),
      h(
        "form.filters",
        { ref: form, autocomplete: "off", onChange: applyForm, onSubmit: (event) => event.preventDefault() },
        filters(filter, (name) => Map.groupBy(matching({ ...filter, [name]: null }), (group) => group[name])),
      ),
      loaded(page, (tasks) => h(Page, { key: page.path, tasks, filter, before })),
    ),
  ];
}

/** Writes a time of the address in the form that a `datetime-local` input takes. */
function localTime(text) {
  const time = dateOf(text);
  return time.getTime() ? new Date(time - time.getTimezoneOffset() * 60_000).toISOString().slice(0, 16) : "";
}

function filters(filter, groupsBy) {
  function menu(name) {
    const choices = groupsBy(name);
    const values = [...new Set([...choices.keys(), filter[name]])].filter(Boolean).sort();
    const text = (value) =>
      `${name === "subagent" ? subagentName(value) : value} (${number(sum(choices.get(value) ?? [], (group) => group.count))})`;
    return h(
      "label.stacked",
      { key: name },
      FILTER_NAMES[name],
      h(
        "select",
        { name, value: filter[name] ?? "" },
        h("option", { value: "" }, "Any"),
        values.map((value) => h("option", { key: value, value }, text(value))),
      ),
    );
  }
  // The key makes a new input when the address changes. Until then an update leaves what is typed alone.
  const typed = (name) =>
    h(
      "label.stacked",
      { key: `${name} ${filter[name]}` },
      FILTER_NAMES[name],
      h("input", { name, type: "text", defaultValue: filter[name], placeholder: "Any", spellcheck: false }),
    );
  const time = (name) =>
    h("label.stacked.time", { key: name }, FILTER_NAMES[name], h(TimeBox, { name, value: localTime(filter[name]) }));
  const chip = (name) =>
    filter[name] &&
    h(
      "a.chip",
      {
        key: name,
        href: link("tasks", { ...filter, [name]: null }),
        "aria-label": `Remove the filter: ${FILTER_NAMES[name]} ${filter[name]}`,
      },
      h("span.clip", `${FILTER_NAMES[name]} ${filter[name]}`),
    );
  return [
    MENUS.map(menu),
    TYPED.map(typed),
    TIMES.map(time),
    FROM_LINKS.map(chip),
    Object.keys(filter).length > 0 && a(link("tasks"), "Clear"),
  ];
}

// Unlike the other boxes, this one is not made anew when its value changes. That happens with each digit, and a new
// input would lose the focus.
function TimeBox({ name, value }) {
  const box = useRef();
  useLayoutEffect(() => void (box.current.value === value || (box.current.value = value)), [value]);
  return h("input", { ref: box, name, type: "datetime-local" });
}

function Page({ tasks, filter, before }) {
  const now = useNow();
  const shown = tasks.slice(0, PAGE_ROWS);
  const older = tasks.length > PAGE_ROWS && link("tasks", { ...filter, before: shown.at(-1).sequence });
  return [
    shown.length > 0 && columnNames(),
    h(Rows, {
      class: "table",
      items: shown,
      whenEmpty: empty("No such tasks"),
      row: (task) => taskRow(task, now, { wide: true }),
    }),
    (before || older) &&
      h(
        "footer.pager",
        before && a(link("tasks", filter), "Newest"),
        older && h("a", { href: older, rel: "next" }, "Older"),
      ),
  ];
}
