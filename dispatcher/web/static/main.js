// Draws the frame around every view: the navigation, the search box and the state of the connection.

import { render } from "preact";
import { useEffect } from "preact/hooks";
import { Confirmation, Toast, Unlock, askForToken, say } from "./lib/actions.js";
import { a, go, h, link, requestLink, route, taskLink, tenantLink } from "./lib/dom.js";
import { call, feed, followFeed, query, taskPath } from "./lib/server.js";
import { compact, joined } from "./lib/words.js";
import { empty } from "./parts/basics.js";
import { warnings } from "./parts/fleet.js";
import { Approvals } from "./views/approvals.js";
import { Failures } from "./views/failures.js";
import { Models } from "./views/models.js";
import { Overview } from "./views/overview.js";
import { Request, Requests } from "./views/requests.js";
import { Settings } from "./views/settings.js";
import { Task } from "./views/task.js";
import { Tasks } from "./views/tasks.js";
import { Tenants } from "./views/tenants.js";
import { Waiting } from "./views/waiting.js";

// A view with a `name` has a tab of its own. Any other view highlights the tab that it is `under`.
const VIEWS = new Map(
  Object.entries({
    overview: { name: "Overview", component: Overview },
    tasks: { name: "Tasks", component: Tasks },
    task: { under: "tasks", component: Task },
    waiting: { under: "tasks", component: Waiting },
    failures: { name: "Failures", component: Failures, badge: (fleet) => [fleet.failed, "bad"] },
    approvals: { name: "Approvals", component: Approvals, badge: (fleet) => [fleet.approvals, "warn"] },
    requests: { name: "Requests", component: Requests },
    request: { under: "requests", component: Request },
    models: { name: "Models", component: Models },
    tenants: { name: "Tenants", component: Tenants },
    settings: { name: "Settings", component: Settings },
  }),
);

function App() {
  const { fleet, settings, problem, heardAt } = feed.use();
  const { view, id, params } = route.use();
  const { name, under = view, component = Unknown } = VIEWS.get(view) ?? {};
  const role = settings && joined(settings.role, settings.namespace);
  const ready = fleet && settings && problem?.code !== "unpublished";
  const [state, label] = linkState(fleet, problem);
  useEffect(() => void (document.title = joined(name ?? id, role ?? "dispatcher")), [name, id, role]);
  useEffect(() => void (params.key || scrollTo(0, 0)), [view, id, params.before, params.offset, params.after]);
  useEffect(() => void (problem?.code === "unauthorized" && askForToken()), [problem?.code]);

  return [
    h(
      "header.top",
      h(
        "a.brand",
        { href: link("overview") },
        h("img", { src: "static/icon.svg", alt: "", width: 22, height: 22 }),
        "dispatcher",
      ),
      h("p.muted.clip", { id: "role" }, role),
      h(
        "nav",
        { "aria-label": "Views" },
        [...VIEWS].map(([key, each]) => each.name && tab(key, each, key === under, fleet)),
      ),
      h(
        "form",
        { role: "search", onSubmit: find },
        h("input", {
          name: "wanted",
          type: "search",
          placeholder: "Id or tenant",
          "aria-label": "Open a task, a request or a tenant",
          autocomplete: "off",
          spellcheck: false,
          required: true,
        }),
      ),
      h("p.pill", { id: "link", class: state, role: "status" }, label),
    ),
    h("div", { id: "problem", role: "alert" }, problem && h("p.banner", { class: state }, explain(problem, heardAt))),
    h(
      "main",
      { class: problem && "stale" },
      ready && [h("div", { id: "warnings" }, warnings(fleet)), h(component, { key: `${view} ${id}`, id, params })],
    ),
    h(Toast),
    h(Confirmation),
    h(Unlock),
  ];
}

const Unknown = () => empty("There is no such view", a(link("overview"), "Go to the overview"));

function tab(key, { name, badge }, isCurrent, fleet) {
  const [figure, tone] = (fleet && badge?.(fleet)) ?? [];
  return h(
    "a",
    { key, href: link(key), "aria-current": isCurrent && "page" },
    name,
    figure > 0 && [" ", h("span.badge", { class: tone }, compact(figure))],
  );
}

function linkState(fleet, problem) {
  if (problem) return problem.code === "unpublished" ? ["vacant", "No fleet yet"] : ["lost", "Disconnected"];
  return fleet ? ["live", "Live"] : ["connecting", "Connecting…"];
}

function explain({ code, message }, heardAt) {
  if (code === "unpublished") {
    return [
      h("strong", "There is no fleet in this namespace yet."),
      " Start ",
      h("code", "dispatcher worker"),
      " with the same Redis URL, and it shows here.",
    ];
  }
  const staleness = heardAt && ` This is the fleet as it was at ${heardAt.toLocaleTimeString()}.`;
  if (code === "unauthorized") {
    const enter = h("button.link", { onClick: () => askForToken() }, "Enter the new one");
    return [h("strong", "The server no longer takes this tab's token."), staleness, " ", enter];
  }
  if (code === "disconnected") return [h("strong", "The connection is lost."), " Trying again.", staleness];
  const headline = code === "unavailable" ? "The server has lost Redis" : "The server cannot read the fleet";
  return [h("strong", headline), ` (${message}).`, staleness];
}

async function find(event) {
  event.preventDefault();
  const form = event.target;
  const wanted = form.elements.wanted.value.trim();
  const { signal } = route.get();
  try {
    const [found, also] = await lookUp(wanted);
    if (signal.aborted) return;
    if (!found) return say(["Not found: no task, request or tenant is named ", h("bdi", wanted), "."], "warn");
    form.reset();
    go(found.address);
    if (also) say(a(also.address, `There is also a ${also.kind} of that name.`));
  } catch (error) {
    say(error.message, "bad");
  }
}

/** Returns the address of each task, request and tenant with this name, or else of a list of names that begin so. */
async function lookUp(search) {
  const [task, { requests }, tenants] = await Promise.all([
    call("GET", taskPath(search)).catch((error) => (error.code === "not_found" ? null : Promise.reject(error))),
    call("GET", query("api/requests", { search, limit: 1 })),
    call("GET", query("api/tenants", { search, limit: 1 })),
  ]);
  const exact = [
    task && { kind: "task", address: taskLink(search) },
    requests[0]?.parent === search && { kind: "request", address: requestLink(search) },
    tenants[0]?.name === search && { kind: "tenant", address: tenantLink(search) },
  ].filter(Boolean);
  const list = tenants.length > 0 ? "tenants" : requests.length > 0 && "requests";
  return exact.length > 0 || !list ? exact : [{ address: link(list, { search }) }];
}

followFeed();
render(h(App), document.getElementById("app"));
