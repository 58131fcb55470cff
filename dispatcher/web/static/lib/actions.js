// Acts on the fleet. Every action goes through `act`, and so keeps the same rules:
//   It names its target, and sends what the user saw of it. The server refuses it if that has changed.
//   It belongs to the page that it began on. Leaving that page closes its dialog, and stops its repeats.
//   It says truthfully what came of it, even if that is unknown.

import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { h, route, shared } from "./dom.js";
import { call, readAgain, setToken } from "./server.js";

const REPEAT_MS = 1500;
const REPEAT_FOR_MS = 60_000;
const TOAST_MS = 8000;
const ARMED_AFTER_MS = 600;

const toast = shared(null);
const question = shared(null);
const tokenQuestion = shared(null);

/** Shows a message at the foot of the screen. Only good news goes away by itself. */
export function say(content, tone = "good") {
  const shown = { content, tone };
  toast.set(shown);
  if (tone === "good") setTimeout(() => toast.get() === shown && toast.set(null), TOAST_MS);
}

/**
 * Does one action, and resolves to the error if it was refused.
 *   seen      fields of the target, as the user saw them
 *   send      `send(request, fields)` makes the calls, and returns what to tell the user, or `{warning}`. It must be
 *             safe to repeat. `request(method, path, body)` works like `call`. In its body, `seen: true` stands for
 *             all the fields of `seen`, and `seen: [names]` for some
 *   ask       the dialog to show first: {title, scope, text, fields, action, danger}. `send` gets its form's values
 *   explain   may return better words for a refusal than the server's
 */
export function act({ ask, ...action }) {
  const { signal } = route.get();
  if (!ask) return sendUntilKnown(action, {}, signal, say);
  // An action that first reads something can come late. Its question must not replace one that the user is answering.
  if (question.get()) return say("Another question was open, so nothing was done. Try it again.", "warn");
  return new Promise((resolve) => {
    const dialog = new AbortController();
    const close = () => dialog.abort();
    const report = (content, tone) =>
      dialog.signal.aborted ? say(content, tone) : question.merge({ notice: { content, tone } });
    signal.addEventListener("abort", close, { signal: dialog.signal });
    dialog.signal.addEventListener("abort", () => resolve(question.set(null)));

    async function submit(fields) {
      const error = await sendUntilKnown(action, fields, dialog.signal, report);
      if (!error || dialog.signal.aborted) return close();
      // The user has now been shown the change, so doing it again goes ahead.
      if (error.now) action.seen = { ...action.seen, ...error.now };
      question.merge({ error });
    }
    question.set({ ...ask, submit, close });
  });
}

async function sendUntilKnown({ seen, send, explain }, fields, signal, report) {
  const giveUpAt = Date.now() + REPEAT_FOR_MS;
  const some = (names) => (names === true ? seen : Object.fromEntries(names.map((name) => [name, seen[name]])));
  const request = (method, path, body) =>
    call(method, path, body?.seen ? { ...body, seen: some(body.seen) } : body, { signal });
  let repeated = false;
  while (true) {
    try {
      const outcome = await send(request, { ...fields, repeated });
      say(outcome.warning ?? outcome, outcome.warning ? "warn" : "good");
      return readAgain();
    } catch (error) {
      if (error.status === 401 || error.status === 403) {
        if (await askForToken({ admin: error.status === 403, signal })) continue;
        say(repeated ? "The outcome is unknown." : "Nothing was changed: that needs a token.", "warn");
        return;
      }
      if (error.refused) {
        const reason = explain?.(error) || `Refused: ${error.message}`;
        report([repeated && "The first try's outcome is unknown. ", reason], "bad");
        readAgain();
        return error;
      }
      const goesOn = Date.now() < giveUpAt;
      if (!signal.aborted) {
        report(
          `${error.message} The outcome is unknown. ${goesOn ? "Asking again…" : "It is safe to try again."}`,
          "warn",
        );
        if (!goesOn) return error;
        await pause(REPEAT_MS, signal);
      }
      if (signal.aborted)
        return say("You left before the answer came. The outcome is unknown, and it is not sent again.", "warn");
    }
    repeated = true;
  }
}

const pause = (ms, signal) =>
  new Promise((resolve) => {
    setTimeout(resolve, ms);
    signal.addEventListener("abort", resolve);
  });

/** Returns `[busy, run]`, where `run(action)` does nothing while an earlier action is under way. */
function useBusy() {
  const [, redraw] = useState();
  const busy = useRef(false);
  async function run(action) {
    if (busy.current) return;
    redraw((busy.current = true));
    await Promise.resolve(action()).finally(() => redraw((busy.current = false)));
  }
  return [busy.current, run];
}

/** Returns `[busy, onSubmit]` for a form. Submitting calls `action(form)`, unless an earlier call is under way. */
export function useSubmit(action) {
  const [busy, run] = useBusy();
  function onSubmit(event) {
    event.preventDefault();
    run(() => action(event.target));
  }
  return [busy, onSubmit];
}

export const valuesOf = (form) =>
  Object.fromEntries([...new FormData(form)].map(([name, text]) => [name, text.trim()]));

/**
 * Returns false for a moment after a component appears or its `meaning` changes, since a click then was aimed at what
 * stood there before.
 */
export function useArmed(meaning = true) {
  const [armedFor, arm] = useState();
  useEffect(() => {
    const timer = setTimeout(() => arm(meaning), ARMED_AFTER_MS);
    return () => clearTimeout(timer);
  }, [meaning]);
  return armedFor === meaning;
}

/** Draws a button for an async `action`. It stays enabled while that runs, so as to keep the keyboard's focus. */
export function Button({ action, children, ...props }) {
  const [busy, run] = useBusy();
  return h("button", { "aria-busy": busy, onClick: () => run(action), ...props }, children);
}

/** Draws the message. The page keeps that much room free at its foot, so that the message covers no button. */
export function Toast() {
  const shown = toast.use();
  const box = useRef();
  useLayoutEffect(() => document.documentElement.style.setProperty("--toast", `${box.current.offsetHeight}px`));
  return h(
    "div",
    { id: "toast", role: "status", ref: box },
    shown &&
      h(
        "div.toast",
        { class: shown.tone },
        h("p", shown.content),
        h("button.quiet", { "aria-label": "Dismiss", onClick: () => toast.set(null) }, "×"),
      ),
  );
}

/** Draws the dialog of an action. It stays open until that is done, so a refusal loses nothing that was typed. */
export function Confirmation() {
  const asked = question.use();
  return asked && h(Question, asked);
}

function Question({ title, scope = {}, text, fields = [], action, danger, submit, close, notice, error }) {
  const [busy, onSubmit] = useSubmit((form) => submit(valuesOf(form)));
  const shownNotice = notice && h("p.notice", { class: notice.tone, role: "alert" }, notice.content);
  const field = ({ label, ...input }) => [
    input.type === "checkbox"
      ? h("label.tool", h("input", input), label)
      : h("label.stacked", label, h("input", { "aria-invalid": error?.key === input.name, ...input })),
    error?.key === input.name && shownNotice,
  ];
  return h(
    Dialog,
    { title, onClose: close },
    h(
      "form",
      { autocomplete: "off", onSubmit },
      h(
        "dl.facts.scope",
        Object.entries(scope)
          .filter(([, value]) => value)
          .map(([name, value]) => h("div", h("dt", name), h("dd", h("bdi", value)))),
      ),
      h("p", text),
      fields.map(field),
      !fields.some(({ name }) => name === error?.key) && shownNotice,
      h(
        "footer",
        h("button", { autofocus: !fields.some((each) => each.autofocus), onClick: close }, "Go back"),
        h("button.primary", { class: danger && "danger", "aria-busy": busy }, action, error?.now && " anyway"),
      ),
    ),
  );
}

/** Draws a modal dialog, which is open for as long as it is drawn. Closing it puts the focus back where it was. */
function Dialog({ title, onClose, children }) {
  const dialog = useRef();
  useLayoutEffect(() => {
    const element = dialog.current;
    element.showModal();
    return () => element.close();
  }, []);
  return h("dialog", { ref: dialog, "aria-label": title, onCancel: onClose, onClose }, h("h2", title), children);
}

// Asking for a token: the admin token when a change of a limit needs it, or a new one when the server's has changed.

/** Resolves to whether the user has given a token that works. */
export function askForToken({ admin = false, signal = route.get().signal } = {}) {
  tokenQuestion.get()?.answer(false);
  return new Promise((resolve) => {
    function answer(isGiven) {
      if (tokenQuestion.get()?.answer === answer) tokenQuestion.set(null);
      resolve(isGiven);
    }
    signal.addEventListener("abort", () => answer(false));
    tokenQuestion.set({ admin, answer });
  });
}

export function Unlock() {
  const asked = tokenQuestion.use();
  if (!asked) return null;
  const { admin, answer, fault } = asked;
  const name = admin ? "admin token" : "token";

  async function onSubmit(event) {
    event.preventDefault();
    const { token } = valuesOf(event.target);
    const reply = await call("GET", "api/access", undefined, { token }).catch((error) => ({ error }));
    if (tokenQuestion.get()?.answer !== answer) return;
    if (reply.error || (admin && !reply.admin)) {
      return tokenQuestion.merge({
        fault: reply.error?.refused === false ? reply.error.message : `That is not the ${name}.`,
      });
    }
    setToken(token);
    answer(true);
  }

  return h(
    Dialog,
    { title: admin ? "This needs the admin token" : "The server's token has changed", onClose: () => answer(false) },
    h(
      "form",
      { onSubmit },
      h(
        "p",
        admin ? "From beyond loopback, this takes the server's " : "Give the server's present ",
        h("code", admin ? "ROLEBOX_WEB_ADMIN_TOKEN" : "ROLEBOX_WEB_TOKEN"),
        ". This tab keeps it until it is reloaded.",
      ),
      h(
        "label.stacked",
        admin ? "Admin token" : "Token",
        h("input", {
          name: "token",
          type: "password",
          pattern: "\\s*[!-~]+\\s*",
          autocomplete: "one-time-code",
          required: true,
          autofocus: true,
        }),
      ),
      fault && h("p.bad", { role: "alert" }, fault),
      h("footer", h("button", { onClick: () => answer(false) }, "Go back"), h("button.primary", "Unlock")),
    ),
  );
}
