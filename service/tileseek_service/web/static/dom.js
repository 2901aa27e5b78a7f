// DOM helpers. Strings are always inserted as text nodes, so untrusted text is never parsed as HTML.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export const createButton = (content, label, onclick) =>
  createElement("button", { type: "button", title: label, ariaLabel: label, onclick }, content);

export const formatCount = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
