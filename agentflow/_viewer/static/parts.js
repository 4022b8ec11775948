// Small pieces that several views share.

import { h, setAttribute, setText, styled, svg } from "./dom.js";
import { count, revealed, statusInWords } from "./format.js";

const LONG_TEXT = 3000;
const FILE_DATA_SHOWN = 40;
const ICONS = {
  inbox: "M2 9l2-6h8l2 6v4H2zM2 9h3.5l1 2h3l1-2H14",
  theme: "M13.8 9.6A6 6 0 116.4 2.2a5.2 5.2 0 007.4 7.4z",
  tool: "M3 4.5L6.5 8 3 11.5M8.5 12H13",
  model: "M8 2l1.6 4.4L14 8l-4.4 1.6L8 14l-1.6-4.4L2 8l4.4-1.6z",
  retry: "M13 8a5 5 0 11-1.6-3.7M12 1.5v3.2H8.8",
  person: "M8 8a2.7 2.7 0 100-5.4A2.7 2.7 0 008 8zM3 14c.5-2.5 2.4-3.7 5-3.7s4.5 1.2 5 3.7",
  alert: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5v.1",
  graph: "M2 2.5h4v3H2zM2 10.5h4v3H2zM10 6.5h4v3h-4zM6 4c3 0 1 4 4 4M6 12c3 0 1-4 4-4",
  file: "M4 2h5l3 3v9H4zM9 2v3h3",
  chat: "M2.5 3h11v8H7l-3 2.5V11H2.5z",
};

export function icon(name) {
  return svg("svg", { class: "icon", viewBox: "0 0 16 16", "aria-hidden": true }, svg("path", { d: ICONS[name] }));
}

export const dot = () => h("span.dot", { "aria-hidden": true });
export const pill = () => h("span.pill", dot(), h("span"));

export function setPill(element, status) {
  setAttribute(element, "data-status", status);
  setText(element.lastChild, statusInWords(status));
}

export function emptyState(iconName, title, ...explanation) {
  return h("div.empty", icon(iconName), h("h2", title), h("p", ...explanation));
}

/**
 * A name that is too long loses its middle, since such names tend to differ at their ends. The hash at the end of a
 * flow's chat says less than the agent's name before it, so it gets only the room that is left.
 */
export function shortened(name) {
  const [hash = ""] = name.match(/-(?=\d*[a-f])[0-9a-f]{8}(#\d+)?$/) ?? [];
  const letters = [...name.slice(0, name.length - hash.length)];
  const cut = Math.max(letters.length - 8, 6);
  const [start, end] = [letters.slice(0, cut).join(""), letters.slice(cut).join("")];
  const parts = [h("span.clip", start), end && h("span.end", end), hash && h("span.hash.clip", hash)];
  return h("span.shortened", { title: hash ? null : name }, parts);
}

export function avatar(name) {
  const letters = [...name];
  const initial = letters.find((letter) => letter !== "_");
  const hue = letters.reduce((hash, letter) => (hash * 47 + letter.codePointAt(0)) % 359, 0);
  return styled(h("span.avatar", { "aria-hidden": true }, initial?.toUpperCase()), { "--hue": hue });
}

/** A long text is cut until the reader asks for the rest. */
export function clipped(text, render, longest = LONG_TEXT) {
  if (text.length <= longest) return render(text);
  const expand = () => {
    box.replaceChildren(render(text));
    box.focus({ preventScroll: true });
  };
  const more = h("button.link", { type: "button", onclick: expand }, `Show all ${count(text.length)} characters`);
  const box = h("div", { tabindex: -1 }, render(`${text.slice(0, longest)}…`), more);
  return box;
}

/** Names and values. With `exact`, nothing is cut or hidden. */
export function fieldList(fields, { exact = false } = {}) {
  const value = ({ text, is_string, is_file }) => {
    const render = (shown) => h(is_string ? "span.string" : "span.literal", shown);
    return exact ? render(revealed(text)) : clipped(text, render, is_file ? FILE_DATA_SHOWN : LONG_TEXT);
  };
  const rows = fields.map((field) => [h("dt", revealed(field.name)), h("dd", value(field))]);
  return fields.length > 0 && h("dl.fields", rows);
}

let toastTimer;

export function toast(text) {
  const element = document.getElementById("toast");
  element.textContent = text;
  element.classList.remove("past");
  clearTimeout(toastTimer);
  // The words stay, for a screen reader that has not got to them yet.
  toastTimer = setTimeout(() => element.classList.add("past"), 5000);
}
