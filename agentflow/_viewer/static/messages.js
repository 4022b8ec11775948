// What a message says: text, tool calls and their results.

import { h } from "./dom.js";
import { clipped, fieldList, icon } from "./parts.js";

export function messageBody({ text, calls, results }) {
  if (!text && !calls.length && !results.length) return h("p.muted", "An empty message");
  return [
    text && clipped(text, prose),
    calls.map((call) => h("div.call", h("header", icon("tool"), h("code", call.tool)), fieldList(call.arguments))),
    results.map(output),
  ];
}

export const output = (text) => clipped(text, (shown) => h("pre", shown));

/** Fenced code is set apart. No other markup is read: links and images would leave the page. */
function prose(text) {
  const pieces = text.split(/^```[\w+#.-]*[ \t]*$/m).map((piece) => piece.replace(/^\n|\n$/g, ""));
  return h(
    "div.prose",
    pieces.map((piece, index) => piece && h(index % 2 ? "pre" : "p.text", piece)),
  );
}
