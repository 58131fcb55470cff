// The settings card. What the user has typed is kept apart from what is in force, so an update never overwrites it.

import { call } from "./api.js";
import { byId, h, render } from "./dom.js";
import { count } from "./words.js";

const GROUPS = {
  "Slots and queue": {
    maxConcurrent: "Slots per model",
    syncReservedSlots: "Reserved for sync",
    maxActivePerParent: "Slots per parent",
    maxQueueDepth: "Queue depth",
  },
  "Request budget": {
    maxCostPerRequest: "Cost (USD)",
    maxInputTokensPerRequest: "Input tokens",
    maxOutputTokensPerRequest: "Output tokens",
    maxTotalSessionsPerRequest: "Sessions",
  },
  "Session budget": { maxCostPerSession: "Cost (USD)", maxInputTokensPerSession: "Input tokens" },
  Planner: { plannerOnly: "Only plans", plannerModel: "Model", plannerReasoningEffort: "Effort" },
  "Delegated work": { workerProvider: "Provider", workerModel: "Model", workerReasoningEffort: "Effort" },
  Teams: { maxMembers: "Members", maxConcurrentMembers: "Working at once" },
  Supervision: { superviseEnabled: "Supervise children", superviseIntervalSeconds: "Interval (seconds)" },
};
const MODEL_LIMITS = {
  ...GROUPS["Slots and queue"],
  maxConcurrent: "Slots",
  requestsPerMinute: "Calls per minute",
  tokensPerMinute: "Tokens per minute",
};

const form = byId("settings");
const edits = new Map();
let config = null;
let writable = null; // the feed is the same for everyone, so this is asked for
let refusal = null;
let notice = "";
let saving = false;

export async function showSettings(latest) {
  config = latest;
  draw();
  writable ??= (await call("GET", "api/settings").catch(() => null))?.writable;
  draw();
}

const inForce = (key) => config.settings[key] ?? { value: null, source: "default" };
const asText = (value) => (Array.isArray(value) ? value.join(", ") : String(value ?? ""));
const shown = (key) => (edits.has(key) ? edits.get(key) : inForce(key).value);
const liveKeys = () => Object.keys(config.settings).filter((key) => inForce(key).source === "live");

function edit(key, value) {
  if (asText(value) === asText(inForce(key).value)) edits.delete(key);
  else edits.set(key, value);
  if (refusal?.key === key) refusal = null;
  notice = "";
  draw();
}

async function save(changes, done) {
  if (saving) return;
  saving = true;
  const sent = new Map(edits);
  try {
    config = await call("PATCH", "api/settings", changes);
    // What was typed while the call was under way stays.
    for (const key of Object.keys(changes)) if (edits.get(key) === sent.get(key)) edits.delete(key);
    [refusal, notice] = [null, done];
  } catch (error) {
    [refusal, notice] = [error, ""];
  }
  saving = false;
  draw();
  const faulty = form.querySelector("[aria-invalid]");
  faulty?.closest("details")?.setAttribute("open", "");
  faulty?.focus();
}

function draw() {
  const named = new Set(Object.values(GROUPS).flatMap(Object.keys));
  const others = Object.keys(config.settings).filter((key) => !named.has(key) && !key.startsWith("models."));
  const limitsOf = (model) => Object.entries(MODEL_LIMITS).map(([name, label]) => [`models.${model}.${name}`, label]);
  render(byId("settings-fields"),
    h("div.groups", Object.entries(GROUPS).map(([name, labels]) => group(name, Object.entries(labels)))),
    toolList(),
    h("details", h("summary", "Limits of one model"),
      h("div.groups", config.models.map((model) => group(model, limitsOf(model))))),
    h("details", h("summary", "All other settings"), h("div.others", others.map((key) => field(key, key)))));
  byId("settings-lock").disabled = !writable;
  byId("settings-actions").classList.toggle("pending", edits.size > 0);
  byId("discard").hidden = edits.size === 0;
  render(byId("settings-note"), writable === false
    ? "Read-only: this page is not on loopback. Use dispatcher config set."
    : "A saved value acts at once on the whole fleet. An empty field unsets it; “none” lifts a limit.");
  render(byId("settings-status"), refusal
    ? h("span.bad", "Nothing was changed. ", !form.querySelector("[aria-invalid]") && refusal.message)
    : notice || (edits.size > 0 && count(edits.size, "unsaved change")));
}

function group(name, fields) {
  return h("fieldset", { key: name }, h("legend", name), fields.map(([key, label]) => field(key, label)));
}

function field(key, label) {
  const fault = refusal?.key === key && refusal.message;
  const id = `setting-${encodeURIComponent(key)}`;
  const described = { "aria-invalid": fault && "true", "aria-describedby": `${id}-${fault ? "fault" : "source"}` };
  const help = config.help[key.replace(/^models\..*\./, "models.")];
  const exempt = config.models.filter((model) => inForce(`models.${model}.${key}`).value !== null);
  const wide = /(Model|Provider|Effort|Tools)$/.test(key);
  return h("div.field", { key, class: edits.has(key) && "edited", "data-wide": wide },
    h("label", { for: id, title: `${key}: ${help}` }, label),
    control(key, { id, name: key, ...described }),
    sourceOf(key, `${id}-source`),
    exempt.length > 0 &&
      h("p.aside.muted", { title: exempt.join("\n") }, `Overridden for ${count(exempt.length, "model")}, below`),
    fault && h("p.aside.bad", { id: `${id}-fault`, role: "alert" }, fault));
}

// A live "no limit" or a switch has no text to empty, so every live value has a button that unsets it.
function sourceOf(key, id) {
  const { source } = inForce(key);
  if (source !== "live") return h("span.source", { id, class: source }, source === "environment" ? "env" : source);
  const onclick = () => save({ [key]: null }, "Unset.");
  return h("button.source", { id, type: "button", title: `Unset ${key}`, onclick }, source);
}

function control(key, common) {
  if (typeof inForce(key).value === "boolean") {
    const onchange = (event) => edit(key, event.target.checked);
    return h("input", { ...common, type: "checkbox", role: "switch", checked: shown(key), onchange });
  }
  const props = { ...common, value: asText(shown(key)), oninput: (event) => edit(key, event.target.value) };
  if (key.endsWith("Effort")) {
    return h("select", props, ["", ...config.efforts].map((value) => h("option", { value }, value || "unset")));
  }
  const general = key.startsWith("models.") ? inForce(key.split(".").at(-1)).value : null;
  const unset = /^(max|models\.)/.test(key) ? "no limit" : "unset";
  return h("input", { ...props, type: "text", placeholder: general ?? unset, spellcheck: "false" });
}

// A tool's box says whether the planner is denied it. The two lists behind the boxes are under "All other settings".
function toolList() {
  const names = (key) => asText(shown(key)).split(/[\s,]+/).filter(Boolean);
  const has = (key, tool) => names(key).some((pattern) => glob(pattern).test(tool.name));
  const gated = shown("plannerOnly");
  const denied = (tool) => gated && (tool.working || has("deniedTools", tool)) && !has("allowedTools", tool);

  function toggle(tool, deny) {
    const [into, outOf] = deny ? ["deniedTools", "allowedTools"] : ["allowedTools", "deniedTools"];
    edit(outOf, names(outOf).filter((name) => name.toLowerCase() !== tool.name.toLowerCase()));
    if (denied(tool) !== deny) edit(into, [...new Set([...names(into), tool.name])]);
  }

  const sources = [...new Set([inForce("deniedTools").source, inForce("allowedTools").source])].join(", ");
  return h("fieldset.tools", { disabled: !gated },
    h("legend", "Tools denied to the planner ", h("span.source", sources)),
    config.tools.length === 0 && h("p.muted", "No live worker has published its tools."),
    config.tools.map((tool) =>
      h("label", { key: tool.name },
        h("input", { type: "checkbox", checked: denied(tool), onchange: () => toggle(tool, !denied(tool)) }),
        tool.name)));
}

const glob = (pattern) => new RegExp(`^${pattern.replace(/[^\w*]/g, "\\$&").replace(/\*+/g, ".*")}$`, "i");

form.onsubmit = (event) => {
  event.preventDefault();
  if (edits.size > 0) save(Object.fromEntries(edits), "Saved.");
};
byId("discard").onclick = () => {
  edits.clear();
  refusal = null;
  draw();
};
byId("restore").onclick = () => {
  const keys = liveKeys();
  if (keys.length === 0 || confirm(`Unset every live value (${keys.join(", ")})?`)) {
    edits.clear();
    save(Object.fromEntries(keys.map((key) => [key, null])), "No live value is set.");
  }
};
