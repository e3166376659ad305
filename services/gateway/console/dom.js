// Making elements, and updating a page in place. Text is only ever set as text.

const SHAPES = new Set(["svg", "rect", "line", "g", "title"]);

function dispatch(event) {
  this.listeners[event.type]?.(event);
}

function listen(element, listeners) {
  element.listeners = listeners;
  for (const type in listeners) element.addEventListener(type, dispatch);
}

/** The nodes that `children` stand for. Lists are flattened, and what is not there is left out. */
export function nodes(...children) {
  const shown = children.flat(Infinity).filter((it) => it != null && it !== false && it !== "");
  return shown.map((it) => (it instanceof Node ? it : document.createTextNode(it)));
}

/** `h("a.button", { href, onclick }, "text")`. The attributes may be left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SHAPES.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  const listeners = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) listeners[name.slice(2)] = value;
    else if (value != null && value !== false)
      element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.classList.add(...classes);
  listen(element, listeners);
  element.append(...nodes(children));
  return element;
}

/**
 * Gives `parent` these children, but keeps the nodes that it has where they match, and so the focus, the
 * selection and what was typed. Siblings match by `data-key`, or else by their order.
 */
export function update(parent, ...children) {
  const kind = (node) =>
    `${node.nodeName} ${node.dataset?.key ?? node.className?.baseVal ?? node.className}`;
  const unused = Map.groupBy(parent.childNodes, kind);
  const pairs = nodes(children).map((next) => [unused.get(kind(next))?.shift(), next]);
  for (const node of [...unused.values()].flat()) node.remove();
  let place = parent.firstChild;
  for (const [old, next] of pairs) {
    if (old) patch(old, next);
    if (old && old === place) place = place.nextSibling;
    else parent.insertBefore(old ?? next, place);
  }
}

function patch(old, next) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== next.data) old.data = next.data;
    return;
  }
  for (const name of old.getAttributeNames())
    if (!next.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of next.attributes)
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  listen(old, next.listeners);
  // A custom element draws itself.
  if (!old.localName.includes("-")) update(old, [...next.childNodes]);
}
