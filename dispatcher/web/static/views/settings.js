// Shows and edits the settings. The server says what the unsaved edits would lead to, so no rule is repeated here.

import { useEffect, useState } from "preact/hooks";
import { Button, act, say, useSubmit } from "../lib/actions.js";
import { h, shared } from "../lib/dom.js";
import { call, feed, useRead } from "../lib/server.js";
import { count } from "../lib/words.js";
import { card, heading } from "../parts/basics.js";

const PREVIEW_AFTER_MS = 200;
const POOL = {
  maxConcurrent: "Slots per model",
  syncReservedSlots: "Reserved for sync",
  maxActivePerParent: "Slots per parent",
  maxQueueDepth: "Queue depth",
};
const GROUPS = {
  "Slots and queue": POOL,
  "Request budget": {
    maxCostPerRequest: "Cost (USD)",
    maxInputTokensPerRequest: "Input tokens",
    maxOutputTokensPerRequest: "Output tokens",
    maxTotalSessionsPerRequest: "Sessions",
  },
  "Daily and monthly budgets": {
    maxCostPerDay: "Fleet, a day (USD)",
    maxCostPerMonth: "Fleet, a month (USD)",
    maxCostPerTenantPerDay: "Tenant, a day (USD)",
    maxCostPerTenantPerMonth: "Tenant, a month (USD)",
  },
  Planner: { plannerOnly: "Only plans", plannerModel: "Model", plannerReasoningEffort: "Effort" },
  "Delegated work": { workerProvider: "Provider", workerModel: "Model", workerReasoningEffort: "Effort" },
  "Session budget": { maxCostPerSession: "Cost (USD)", maxInputTokensPerSession: "Input tokens" },
  Teams: { maxMembers: "Members", maxConcurrentMembers: "Working at once" },
  Supervision: { superviseEnabled: "Supervise children", superviseIntervalSeconds: "Interval (seconds)" },
};
const MODEL_LIMITS = {
  ...POOL,
  maxConcurrent: "Slots",
  requestsPerMinute: "Calls per minute",
  tokensPerMinute: "Tokens per minute",
};

export function Settings({ params }) {
  const { settings } = feed.use();
  const { edits } = draft.use();
  const access = useRead("api/access", "once");
  const preview = usePreview(settings);
  const [saving, onSubmit] = useSubmit(async () => unsaved > 0 && save(editsToSend(), "Saved."));
  useEffect(() => reveal(params.key), [params.key]);

  const unsaved = Object.keys(edits).length;
  const field = (key, label) => h(Field, { key, name: key, label, preview, unset: () => unsetOne(key) });
  const group = (name, labels, prefix = "") => {
    const keys = Object.keys(labels).filter((key) => prefix || key in settings.settings);
    return (
      keys.length > 0 &&
      h(
        "fieldset",
        { key: name },
        h("legend", name),
        keys.map((key) => field(prefix + key, labels[key])),
      )
    );
  };
  const named = new Set(Object.values(GROUPS).flatMap(Object.keys));
  const others = Object.keys(settings.settings).filter((key) => !named.has(key) && !key.startsWith("models."));

  return [
    heading(
      "Settings",
      "A saved value acts at once on the whole fleet. An empty field unsets it, and “none” lifts a limit.",
      h(Button, { action: restoreDefaults }, "Restore defaults"),
    ),
    access.data?.admin === false && h("p.banner", "This page is not on loopback, so saving takes the admin token."),
    h(
      "form.stack",
      { id: "settings", autocomplete: "off", onSubmit },
      h(
        "div.card.groups",
        Object.entries(GROUPS).map(([name, labels]) => group(name, labels)),
      ),
      toolList((preview ?? settings).tools, edits),
      h(
        "details.card",
        h("summary", "Limits of one model"),
        h(
          "div.groups",
          settings.models.map((model) => group(model, MODEL_LIMITS, `models.${model}.`)),
        ),
      ),
      h(
        "details.card",
        h("summary", "All other settings"),
        h(
          "div.groups.others",
          others.map((key) => field(key, key)),
        ),
      ),
      h(
        "footer.card.save-bar",
        { class: unsaved > 0 && "pending" },
        h("button.primary", { "aria-busy": saving }, "Save"),
        unsaved > 0 && h("button", { onClick: () => draft.merge({ edits: {}, fault: null }) }, "Discard"),
        h("span.muted", unsaved > 0 ? count(unsaved, "unsaved change") : "No unsaved changes"),
      ),
    ),
  ];
}

/** Asks the server for the settings as they would be once the edits are saved. Returns them, or null. */
function usePreview(settings) {
  const [answer, setAnswer] = useState(null);
  const { values, deny_tools } = editsToSend();
  const asked = JSON.stringify({ values, deny_tools });
  useEffect(() => {
    if (Object.keys({ ...values, ...deny_tools }).length === 0) return;
    let current = true;
    const ask = () => call("POST", "api/settings/preview", { values, deny_tools }).catch(() => null);
    const timer = setTimeout(() => ask().then((view) => current && setAnswer({ asked, view })), PREVIEW_AFTER_MS);
    return () => {
      current = false;
      clearTimeout(timer);
    };
  }, [asked, settings]);
  return answer?.asked === asked ? answer.view : null;
}

const ROUTE = ["workerProvider", "workerModel"];
const isLiveValue = (key) => inForce(key).source === "live";

/** Saves changes, after the dialog `ask` if there is one. `done` is what to tell the user then. */
async function save({ seen, ...changes }, done, ask) {
  const error = await act({
    seen,
    ask,
    async send(request) {
      feed.merge({ settings: await request("POST", "api/settings/edits", { ...changes, seen: true }) });
      forgetSaved(changes);
      return done;
    },
    explain: ({ key }) => !ask && key in draft.get().edits && "Nothing was saved. The reason is beside its field.",
  });
  if (!error?.key) return;
  draft.merge({ fault: error });
  reveal(error.key);
}

function unset(keys, ask) {
  const each = (value) => Object.fromEntries(keys.map((key) => [key, value(key)]));
  const done = `Unset ${keys.length > 2 ? count(keys.length, "value") : keys.join(" and ")}.`;
  return save({ values: each(() => null), seen: each((key) => inForce(key).value) }, done, ask);
}

// A provider and its model make sense only together.
const unsetOne = (key) => unset(ROUTE.includes(key) ? ROUTE.filter(isLiveValue) : [key]);

function restoreDefaults() {
  const keys = Object.keys(feed.get().settings.settings).filter(isLiveValue);
  if (keys.length === 0) return say("No live value is set.");
  const scope = Object.fromEntries(keys.map((key) => [key, described(key, inForce(key).value)]));
  return unset(keys, { title: `Unset ${count(keys.length, "live value")}?`, scope, action: "Unset" });
}

function reveal(key) {
  const input = key && document.getElementsByName(key)[0];
  input?.closest("details")?.setAttribute("open", "");
  input?.focus();
  input?.scrollIntoView({ block: "center" });
}

function toolList(tools, edits) {
  function box({ name, denied, fixed, why }) {
    const key = TOOL + name;
    const edit = edits[key];
    const onChange = (event) => setEdit(key, { value: event.target.checked, seen: edit?.seen ?? inForce(key).value });
    return h(
      "div",
      { key },
      h(
        "label.tool",
        { class: edit && "edited" },
        h("input", {
          type: "checkbox",
          name: key,
          "aria-label": name,
          checked: edit?.value ?? denied,
          disabled: fixed && !edit,
          onChange,
        }),
        h("span", h("code", name), h("small.muted", why)),
      ),
      h("div.small", conflictNote(key, inForce(key).value ? "denied" : "allowed")),
    );
  }
  return card(
    "Tools denied to the planner",
    null,
    tools.length > 0 ? h("div.tools", tools.map(box)) : h("p.empty", "No live worker has published its tools."),
  );
}

// The form's fields. What the user has typed is kept apart from what is in force, and outside the view,
// so that neither an update nor a look at another view overwrites it.

/** The unsaved form. `edits` has each new `value` and the one `seen` before, by key. A box's key is `tools.NAME`. */
const draft = shared({ edits: {}, fault: null });
const TOOL = "tools.";

const NOT_SET = { value: null, source: "default" };
const SOURCES = { environment: "the environment", file: "the role file", preset: "the preset", default: "the default" };

function inForce(key, view = feed.get().settings) {
  if (key.startsWith(TOOL)) return { value: view.tools.find((tool) => TOOL + tool.name === key)?.denied };
  return view.settings[key] ?? NOT_SET;
}

const asText = (value) => (Array.isArray(value) ? value.join(", ") : String(value ?? ""));
const mapped = (fields, change) =>
  Object.fromEntries(Object.entries(fields).flatMap(([key, value]) => change(key, value)));

function editsToSend() {
  const { edits } = draft.get();
  return {
    values: mapped(edits, (key, edit) => (key.startsWith(TOOL) ? [] : [[key, edit.value]])),
    deny_tools: mapped(edits, (key, edit) => (key.startsWith(TOOL) ? [[key.slice(TOOL.length), edit.value]] : [])),
    seen: mapped(edits, (key, edit) => [[key, edit.seen]]),
  };
}

/** Drops the edits that a save has stored. Those made meanwhile stay, and the user's own change is no conflict. */
function forgetSaved({ values, deny_tools = {} }) {
  const saved = { ...values, ...mapped(deny_tools, (name, denied) => [[TOOL + name, denied]]) };
  const rebased = (key, edit) => (edit.value === saved[key] ? [] : [[key, { ...edit, seen: inForce(key).value }]]);
  draft.set({
    edits: mapped(draft.get().edits, (key, edit) => (key in saved ? rebased(key, edit) : [[key, edit]])),
    fault: null,
  });
}

function setEdit(key, edit) {
  const {
    edits: { [key]: _, ...others },
    fault,
  } = draft.get();
  draft.merge({ edits: edit ? { ...others, [key]: edit } : others, fault: fault?.key === key ? null : fault });
}

/** Draws the choice between the user's edit and someone else's, if the value has changed since the edit began. */
function conflictNote(key, theirs) {
  const [edit, { value }] = [draft.get().edits[key], inForce(key)];
  return (
    edit &&
    ![edit.seen, edit.value].map(asText).includes(asText(value)) &&
    h(
      "p.bad",
      { role: "alert" },
      `Someone else has changed this to ${theirs}. `,
      h("button.link", { onClick: () => setEdit(key, { ...edit, seen: value }) }, "Keep mine"),
      " ",
      h("button.link", { onClick: () => setEdit(key, null) }, "Use theirs"),
    )
  );
}

function Field({ name, label, preview, unset }) {
  const { edits, fault } = draft.use();
  // The text under the caret is not replaced by an update, or the next key would be added to another number.
  const [atFocus, setAtFocus] = useState(null);
  const { value, source } = inForce(name);
  const edit = edits[name];
  const before = edit ? edit.seen : atFocus ? atFocus.value : value;
  const shown = edit ? edit.value : before;
  const conflict = conflictNote(name, described(name, value));
  const refusal = fault?.key === name && fault.code !== "conflict" && fault.message;

  function change(typed) {
    setAtFocus(null);
    setEdit(name, { value: typed, seen: before });
  }

  const id = `setting-${encodeURIComponent(name)}`;
  const common = { id, name, "aria-invalid": Boolean(refusal || conflict), "aria-describedby": `${id}-notes` };
  const focus = { onFocus: () => edit || setAtFocus({ value }), onBlur: () => setAtFocus(null) };
  return h(
    "div.field",
    { class: edit && "edited", "data-wide": /(Model|Provider|Effort|Tools)$/.test(name) || undefined },
    h("label", { for: id }, label),
    control(name, shown, change, common, focus),
    // A live "no limit" or a switch has no text to empty, so every live value has a button that unsets it.
    source === "live"
      ? h(Button, { class: "source", action: unset, "aria-label": `Unset ${name}` }, source)
      : h("span.source", { class: source }, source === "environment" ? "env" : source),
    h(
      "div.notes",
      { id: `${id}-notes` },
      refusal && h("p.bad", { role: "alert" }, refusal),
      conflict,
      !edit &&
        asText(before) !== asText(value) &&
        h("p.warn", `It has just been changed to ${described(name, value)}.`),
      preview && outcome(name, shown, preview),
      help(name, label),
    ),
  );
}

function control(name, shown, change, common, focus) {
  if (typeof inForce(name).value === "boolean") {
    return h("input", {
      ...common,
      type: "checkbox",
      role: "switch",
      checked: shown,
      onChange: (event) => change(event.target.checked),
    });
  }
  const props = { ...common, value: asText(shown), onInput: (event) => change(event.target.value) };
  const { efforts, beneath } = feed.get().settings;
  const placeholder = described(name, name in draft.get().edits ? beneath[name] : null);
  if (name.endsWith("Effort"))
    return h(
      "select",
      props,
      ["", ...efforts].map((value) => h("option", { value }, value || "unset")),
    );
  return h("input", { ...props, ...focus, type: "text", placeholder, spellcheck: false });
}

/** Puts a value into words. A model that has no limit of its own shows the general one. */
function described(name, value, view = feed.get().settings) {
  const general = name.startsWith("models.") ? inForce(name.split(".").at(-1), view).value : null;
  return asText(value ?? general) || (/^(max|models\.)/.test(name) ? "no limit" : "unset");
}

/** Says what will apply after a save, if the field does not show it: it was emptied, or follows from another field. */
function outcome(name, shown, preview) {
  const { value, source } = inForce(name, preview);
  const isEdited = name in draft.get().edits;
  if (isEdited ? asText(shown).trim() !== "" : asText(value) === asText(inForce(name).value)) return null;
  const origin = isEdited && value !== null ? `, from ${SOURCES[source]}` : "";
  return h("p.outcome", `Once saved: ${described(name, value, preview)}${origin}.`);
}

function help(name, label) {
  const { help: texts, models } = feed.get().settings;
  const key = name.replace(/^models\..*\./, "models.");
  const exempt = models.filter((model) => inForce(`models.${model}.${name}`).value !== null);
  return [
    h("p.muted", texts[key]?.replaceAll("`", "")),
    label !== name && key === name && h("p.muted", h("code", name)),
    exempt.length > 0 && h("p.warn", `Overridden below for ${exempt.join(", ")}.`),
  ];
}
