// Describes elements, and brings the page in line with a description by changing only what differs. So an update
// keeps focus, selection, scroll and half-typed text. Text only ever becomes a text node: nothing here parses markup.

const SVG_TAGS = new Set(["svg", "path", "line"]);
const PROPERTIES = new Set(["value", "checked"]);
const FOCUSABLE = "a[href], button, input, select, textarea";
const described = new WeakMap();

/** `h("p.muted.small", {title: "…"}, "text", child)`. A `key` follows an element through changes of order. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const props = rest[0]?.constructor === Object && !rest[0].tag ? { ...rest.shift() } : {};
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  return { tag, props, children: rest };
}

export const byId = (id) => document.getElementById(id);

export function render(parent, ...children) {
  const focused = document.activeElement;
  const order = parent.contains(focused) ? [...parent.querySelectorAll(FOCUSABLE)] : [];
  update(parent, children);
  if (order.includes(focused) && !focused.isConnected) {
    // What had the focus is gone. Its neighbour takes over, so that the keyboard does not start again from the top.
    const at = order.indexOf(focused);
    const heir = [...order.slice(at), ...order.slice(0, at).reverse()].find((element) => element.isConnected);
    heir?.focus({ preventScroll: true });
  }
}

function update(parent, children) {
  const old = new Map([...parent.childNodes].map((node) => [described.get(node)?.key, node]));
  const nodes = [];
  // An absent child keeps its place in the count, so that those after it are not taken for other elements.
  for (const [place, child] of placed(children)) {
    if (child === null || child === undefined || child === false || child === "") continue;
    const key = `${child.tag} ${child.props?.key === undefined ? place : `=${child.props.key}`}`;
    const node = old.get(key) ?? create(child.tag);
    old.delete(key);
    if (child.tag) {
      update(node, child.children);
      setProps(node, child.props, described.get(node)?.props ?? {});
    } else if (node.data !== String(child)) {
      node.data = child;
    }
    described.set(node, { key, props: child.props });
    nodes.push(node);
  }
  for (const node of old.values()) node.remove();
  arrange(parent, nodes);
}

function* placed(children, prefix = "") {
  for (const [index, child] of children.entries()) {
    if (Array.isArray(child)) yield* placed(child, `${prefix}${index}.`);
    else yield [`${prefix}${index}`, child];
  }
}

function create(tag) {
  if (!tag) return document.createTextNode("");
  return SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
}

function setProps(element, props, before) {
  for (const name of Object.keys({ ...before, ...props })) {
    const value = props[name];
    if (PROPERTIES.has(name)) {
      if (element[name] !== value) element[name] = value;
    } else if (name === "key" || value === before[name]) {
      continue;
    } else if (name.startsWith("on")) {
      element[name] = value;
    } else if (name.startsWith("--")) {
      element.style.setProperty(name, value); // the content security policy forbids a style attribute
    } else if (value === null || value === undefined || value === false) {
      element.removeAttribute(name);
    } else {
      element.setAttribute(name, value === true ? "" : value);
    }
  }
}

// Moving an element blurs it, so the one that holds the focus stays and the others move around it.
function arrange(parent, nodes) {
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}
