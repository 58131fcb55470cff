// Draws the small pieces that every view is made of: cards, headings, pills, meters and live lists.

import { useRef, useState } from "preact/hooks";
import { a, go, h } from "../lib/dom.js";
import { number, stateName } from "../lib/words.js";

const TOUCH_HOLD_MS = 3000;
const SHOWN_CHARS = 4000;
const MOST_MARKED = 2000;

export const pill = (state, label = stateName(state)) => h("span.pill", { class: state }, label);

/** Draws a card, with `aside` at the right of its heading. */
export function card(name, aside, ...content) {
  return h("section.card", { "aria-label": name }, h("header", h("h2", name), aside), content);
}

export function heading(name, about, ...actions) {
  return h("header.heading", h("div", h("h1.clamp", name), about && h("p.muted", about)), h("div.buttons", actions));
}

export const empty = (headline, ...advice) => h("div.empty.roomy", h("strong", headline), advice);

/** Draws a list of names and values, leaving out those that have no value. */
export function facts(rows) {
  const shown = Object.entries(rows).filter(([, value]) => value);
  return h(
    "dl.facts",
    shown.map(([name, value]) => h("div", { key: name }, h("dt", name), h("dd", value))),
  );
}

/** Draws what `useRead` gave. A failure is shown above the last data, if there is any. */
export function loaded({ data, error }, draw) {
  return [
    error?.refused && h("p.banner.bad", error.message),
    data === undefined ? !error?.refused && h("p.empty", error?.message ?? "Loading…") : draw(data),
  ];
}

/** Draws the links to the previous and the next page. `at(offset)` gives a page's address. */
export function pager(offset, size, hasMore, at) {
  return (
    (offset > 0 || hasMore) &&
    h(
      "footer.pager",
      offset > 0 && a(at(Math.max(offset - size, 0)), "Previous"),
      hasMore && a(at(offset + size), "Next"),
    )
  );
}

/** Draws a list's tabs, from `{label: [address, isCurrent, tally]}`, and a search box, which leads to `at(text)`. */
export function listBar(tabs, { search, label, at }) {
  const tab = ([name, [href, isCurrent, tally]]) =>
    h("a", { href, "aria-current": isCurrent && "true" }, name, " ", h("span.tally", tally));
  function onSubmit(event) {
    event.preventDefault();
    go(at(event.target.elements.search.value.trim()));
  }
  const box = {
    key: search,
    name: "search",
    type: "text",
    defaultValue: search,
    placeholder: label,
    "aria-label": label,
  };
  return h(
    "div.list-bar",
    h("nav.tabs", Object.entries(tabs).map(tab)),
    h("form", { autocomplete: "off", onSubmit }, h("input", { ...box, spellcheck: false, enterkeyhint: "search" })),
  );
}

/** Draws the start of a text that may be megabytes, with a button for the rest. */
export function LongText({ text }) {
  const [whole, setWhole] = useState(false);
  const cut = !whole && text.length > SHOWN_CHARS;
  return [
    h("pre", cut ? text.slice(0, SHOWN_CHARS) : text),
    cut && h("button.link", { onClick: () => setWhole(true) }, `Show all ${number(text.length)} characters`),
  ];
}

/** Draws text that a person must judge. A character that has no shape, or reorders others, is shown by its code. */
export function visible(text) {
  const code = (character) => `U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;
  const parts = text.split(/((?![\n\t])[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}])/u);
  if (parts.length > MOST_MARKED) return parts.map((part, index) => (index % 2 ? `‹${code(part)}›` : part)).join("");
  return parts.map((part, index) => (index % 2 ? h("mark", code(part)) : part));
}

/** Says whether the user has selected text in the element, or is about to. */
export function isSelecting(element) {
  const selection = getSelection();
  if (!element) return false;
  return (
    Boolean(element.querySelector("pre:active")) ||
    (!selection.isCollapsed && selection.getRangeAt(0).intersectsNode(element))
  );
}

/** Draws a bar. `used` and `reserved` are shares of a limit, from 0 to 1. */
export function meter(used, reserved = 0, tone = used >= 1 ? "bad" : used >= 0.8 && "warn") {
  const shares = { used: Math.min(used, 1), reserved: Math.max(Math.min(reserved, 1 - used), 0) };
  return h(
    "span.meter",
    { class: tone, "aria-hidden": "true" },
    Object.entries(shares).map(([kind, share]) => h("i", { class: kind, style: { "--share": share } })),
  );
}

let touchedAt = -Infinity;
addEventListener("touchstart", () => (touchedAt = performance.now()), { passive: true });

function isAiming() {
  if (performance.now() - touchedAt < TOUCH_HOLD_MS) return true;
  const pointed = matchMedia("(hover: hover)").matches && document.querySelector(".rows:hover");
  return Boolean(pointed || document.querySelector(".rows :focus-visible"));
}

/**
 * Draws a live list. While the user points at any such list, or has the keyboard in one, rows are kept up to date but
 * are not added, removed or moved, so that a click lands on the row that it was meant for. `row(item, isGone)`
 * draws one. The ref `onScreen` gets the items that are drawn and not gone, for an action on them all.
 */
export function Rows({ items, id = (item) => item.id, row, whenEmpty = null, onScreen = {}, ...props }) {
  const before = useRef([]);
  const latest = new Map(items.map((item) => [id(item), item]));
  const frozen = before.current.length > 0 && isAiming();
  const shown = frozen ? before.current.map((item) => latest.get(id(item)) ?? item) : items;
  before.current = shown;
  onScreen.current = shown.filter((item) => latest.has(id(item)));
  if (shown.length === 0) return whenEmpty;
  const behind = frozen && (shown.length !== items.length || shown.some((item, index) => item !== items[index]));
  return h(
    "ul.rows",
    { ...props, "data-behind": behind || undefined },
    shown.map((item) =>
      h("li", { key: id(item), class: !latest.has(id(item)) && "gone" }, row(item, !latest.has(id(item)))),
    ),
  );
}
