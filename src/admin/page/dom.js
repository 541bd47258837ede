// @ts-check
// Builds and updates the document. A string only ever becomes a text node, never markup.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {"ok" | "warn" | "bad" | "idle"} Tone */

/**
 * @param {string} shape A tag and its classes, as `td.number`.
 * @param {...Child} children
 */
export function el(shape, ...children) {
  const [tag, ...classes] = shape.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...present(children));
  return element;
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {...Child} children
 */
export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  element.append(...present(children));
  return set(element, attributes);
}

/**
 * @param {Element} element
 * @param {Record<string, string | number>} attributes
 */
export function set(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, `${value}`);
  return element;
}

/**
 * @param {Tone} tone
 * @param {string} text
 */
export const badge = (tone, text) => el(`span.badge.${tone}`, text);

/**
 * Changes only what differs, so that focus and selected text outlast an update.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function patch(parent, children) {
  const wanted = present(children);
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old instanceof Element && node instanceof Element) {
      for (const name of old.getAttributeNames()) {
        if (!node.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of node.attributes) {
        if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      }
      patch(old, [...node.childNodes]);
    } else if (old.textContent !== node.textContent) old.textContent = node.textContent;
  });
}

/** @param {Child[]} children */
function present(children) {
  return children.flatMap((it) => (it ? [typeof it === "string" ? new Text(it) : it] : []));
}
