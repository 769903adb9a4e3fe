// Building elements. Strings only ever become text nodes and attribute values, never markup.

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

// Children may nest in arrays, and `condition && child` leaves nothing behind.
const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** `h("a.button.quiet", {href, onclick}, "text", child)` */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, children);
}

export function svg(tag, attributes = {}, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Replace an element's children. Keyboard focus moves to the new element with the same `data-key`. */
export function fill(element, ...children) {
  const key = element.contains(document.activeElement) && document.activeElement.dataset.key;
  const nodes = present(children);
  if (nodes.length === 1 && element.childNodes.length === 1 && nodes[0] === element.firstChild) return;
  element.replaceChildren(...nodes);
  if (key) element.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

/** A function `(data, draw)` that fills `element` only when the data differ, so a refresh keeps a selection. */
export function painter(element) {
  let painted;
  return (data, draw) => {
    const signature = JSON.stringify(data);
    if (signature !== painted) fill(element, draw());
    painted = signature;
  };
}

/** Whether a key press is free to be a shortcut. */
export function isShortcut(event) {
  return !(event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input, select, dialog"));
}
