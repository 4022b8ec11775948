// Building the page. Strings only ever become text nodes, and the page's policy forbids parsing any as HTML.

/** `h("p.note.small", {title: "…", onclick}, ...children)`. Null, false and "" children are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
      else setAttribute(element, name, value);
    }
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

export function svg(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// These two leave alone what has not changed, which keeps a reader's selection and saves layout.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function setAttribute(element, name, value) {
  if (value == null || value === false) element.removeAttribute(name);
  else if (element.getAttribute(name) !== String(value)) element.setAttribute(name, value);
}

export function styled(element, properties) {
  for (const [name, value] of Object.entries(properties)) element.style.setProperty(name, value);
  return element;
}

/** Returns a function that shows a list of items, and keeps each one's element so that focus and typing survive. */
export function keyedList(container, keyOf, create, update = () => {}) {
  let known = new Map();
  return (items) => {
    const next = new Map(items.map((item) => [keyOf(item), known.get(keyOf(item)) ?? create(item)]));
    for (const [key, element] of known) if (!next.has(key)) element.remove();
    let place = container.firstChild;
    for (const item of items) {
      const element = next.get(keyOf(item));
      if (element === place) place = place.nextSibling;
      else container.insertBefore(element, place);
      update(element, item);
    }
    known = next;
  };
}
