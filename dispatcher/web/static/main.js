// Joins the live feed to the parts of the page.

import { follow } from "./api.js";
import { byId, h, render } from "./dom.js";
import { pools, processes, teams, warnings, workers } from "./panels.js";
import { requests } from "./requests.js";
import { showSettings } from "./settings.js";
import { summary } from "./summary.js";
import { refreshTask } from "./task.js";
import { joined } from "./words.js";

let history = [];
let subagents = [];
let heardAt = null;

function setLink(state, label, ...problem) {
  document.body.dataset.link = state;
  render(byId("link"), label);
  render(byId("problem"), problem.length > 0 && h("p.banner", { class: state }, problem));
}

const staleness = () => (heardAt ? ` This is the fleet as it was at ${heardAt.toLocaleTimeString()}.` : "");

function showFleet(fleet) {
  heardAt = new Date();
  setLink("live", "Live");
  byId("fleet").hidden = false;
  render(byId("warnings"), warnings(fleet));
  render(byId("summary"), summary(fleet, history));
  render(byId("requests"), requests(fleet, subagents[0]?.id));
  render(byId("pools"), pools(fleet));
  render(byId("workers"), workers(fleet));
  render(byId("processes"), processes(fleet));
  render(byId("teams"), teams(fleet));
  refreshTask(fleet.status.now);
}

function showProblem({ code, message }) {
  if (code === "unpublished") {
    byId("fleet").hidden = true;
    const advice = [" Start ", h("code", "dispatcher worker"), " with the same Redis URL, and it shows here."];
    setLink("vacant", "No fleet yet", h("strong", "There is no fleet in this namespace yet."), advice);
  } else {
    const headline = code === "unavailable" ? "The server has lost Redis" : "The server cannot read the fleet";
    setLink("lost", "Disconnected", h("strong", headline), ` (${message}).`, staleness());
  }
}

follow(
  {
    fleet: showFleet,
    problem: showProblem,
    history: (points) => (history = points),
    settings(settings) {
      const name = joined(settings.role, settings.namespace);
      render(byId("role"), name);
      document.title = name;
      subagents = settings.subagents;
      showSettings(settings);
    },
  },
  () => setLink("lost", "Disconnected", h("strong", "The connection is lost."), " Trying again.", staleness()),
);
