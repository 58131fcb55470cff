// Shows each tenant's share of the slots and its spend, and the form that changes its limits.

import { Button, act } from "../lib/actions.js";
import { a, h, link, tenantLink } from "../lib/dom.js";
import { feed, pathOf, query, useRead } from "../lib/server.js";
import { costOf, count, dollars, joined, number, sum } from "../lib/words.js";
import { eraseButton, releaseButton } from "../parts/accounts.js";
import { Rows, empty, heading, listBar, loaded, meter, pill } from "../parts/basics.js";

const PAGE_ROWS = 50;
const FIELDS = {
  weight: "Weight",
  max_concurrent: "Slots on each model",
  cost_per_day: "USD a day",
  cost_per_month: "USD a month",
};

const ORDERS = { name: "by name", day: "costliest today", month: "this month" };

/** With `name`, it shows that one tenant. */
export function Tenants({ params: { name, search = name, order = search ? null : "name", after } }) {
  const slotsInUse = sum(feed.use().fleet.status.pools, (pool) => pool.active);
  const read = useRead(query("api/tenants", { search, order, after, limit: name ? 1 : PAGE_ROWS + 1 }));
  const tabs = Object.entries(ORDERS).map(([key, label]) => [label, [link("tenants", { order: key }), key === order]]);
  const whenEmpty = search
    ? empty(name ? "Not found" : "No tenant's name begins so")
    : empty("No tenants", h("p", "Give a task a tenant, and it shows here."));
  return [
    heading(
      "Tenants",
      "Tenants that have waiters share each model's slot time by weight. Days and months are UTC.",
      h("a.button", { href: query("api/spend.csv", { tenant: name }) }, "Export spend"),
      name && read.data?.[0]?.name === name && eraseButton("tenant", name),
    ),
    h(
      "section.card",
      { "aria-label": "Tenants" },
      listBar(Object.fromEntries(tabs), {
        search,
        label: "Name begins with",
        at: (text) => link("tenants", { search: text }),
      }),
      loaded(read, (tenants) => {
        const items = tenants.slice(0, PAGE_ROWS).filter((tenant) => !name || tenant.name === name);
        const next = tenants.length > PAGE_ROWS && link("tenants", { search, order, after: items.at(-1).name });
        return [
          h(Rows, {
            key: read.path,
            class: "list",
            items,
            id: (tenant) => tenant.name,
            whenEmpty,
            row: (tenant) => row(tenant, slotsInUse),
          }),
          (after || next) &&
            h("footer.pager", after && a(link("tenants", { search, order }), "First"), next && a(next, "Next")),
        ];
      }),
    ),
  ];
}

function row(tenant, slotsInUse) {
  const { name, weight, max_concurrent, active, waiting, live_tasks, day, month } = tenant;
  const all = Math.max(slotsInUse, active); // the two counts were read a moment apart, and may disagree
  return h(
    "div.tenant",
    h(
      "div",
      h(
        "p",
        a(tenantLink(name), h("strong", h("bdi", name))),
        " ",
        (day.exhausted || month.exhausted) && pill("error", "spent"),
      ),
      h(
        "p.small.muted",
        joined(
          `weight ${weight}`,
          max_concurrent && `at most ${count(max_concurrent, "slot")}`,
          waiting > 0 && `${number(waiting)} in the queue`,
        ),
        " · ",
        a(link("tasks", { tenant: name, state: "live" }), count(live_tasks, "live task")),
      ),
      month.unconfirmed > 0 &&
        h(
          "p.small.warn",
          `${dollars(month.unconfirmed)} unconfirmed this month `,
          releaseButton(month.unconfirmed, { tenant: name }),
        ),
    ),
    gauge(
      "Slots",
      [h("strong", number(active)), h("span.muted", ` of ${number(all)} in use`)],
      meter(active / all || 0, 0, "share"),
    ),
    period("Today", day),
    period("This month", month),
    h(Button, { "aria-label": `Limits of ${name}`, action: () => editLimits(tenant) }, "Limits"),
  );
}

const gauge = (name, figure, bar) => h("div.gauge", h("p.spread", h("span.small.muted", name), h("span", figure)), bar);

function period(name, { cost, limit, reserved, unconfirmed, exhausted, unpriced }) {
  const spent = h("strong", costOf({ cost, unpriced_tokens: unpriced }, limit ?? cost));
  if (limit === null) return gauge(name, [spent, h("span.muted", ", no limit")]);
  return gauge(
    name,
    [spent, h("span.muted", ` of ${dollars(limit, cost)}`)],
    meter(limit > 0 ? cost / limit : 1, (reserved + unconfirmed) / limit || 0, exhausted ? "bad" : undefined),
  );
}

function editLimits(tenant) {
  const before = (name) => String(tenant[name] ?? "");
  const field = ([name, label]) => ({ name, label, type: "number", min: 0, step: "any", defaultValue: before(name) });
  return act({
    seen: Object.fromEntries(Object.keys(FIELDS).map((name) => [name, tenant[name]])),
    ask: {
      title: `Limits of ${tenant.name}`,
      text: "An empty field goes back to the fleet's default.",
      fields: Object.entries(FIELDS).map(field),
      action: "Save",
    },
    // Only what was changed is sent, so that someone else's change to another field stands.
    async send(request, typed) {
      const changed = Object.keys(FIELDS).filter((name) => typed[name] !== before(name));
      const changes = Object.fromEntries(
        changed.map((name) => [name, typed[name] === "" ? null : Number(typed[name])]),
      );
      await request("PATCH", pathOf("tenants", tenant.name), { ...changes, seen: changed });
      return "Saved.";
    },
  });
}
