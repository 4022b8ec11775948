// What a message says: text, files, tool calls and their results.

import { download, requestBlob } from "./api.js";
import { fill, h } from "./dom.js";
import { bytes } from "./format.js";
import { link, markdown } from "./markdown.js";
import { clipped, fieldList, icon } from "./parts.js";

/** `source` is the run, the scope, and the message's `seq` or its place in what the run `said`. Without it, files are only named. */
export function messageBody({ text, files, calls, results }, { source = null, isPlain = false } = {}) {
  if (!text && !files.length && !calls.length && !results.length) return h("p.muted", "An empty message");
  return [
    text && prose(text, isPlain),
    calls.map((call) => h("div.call", h("header", icon("tool"), h("code", call.tool)), fieldList(call.arguments))),
    results.map(output),
    files.map((file, number) => attachment(file, source && { ...source, number })),
  ];
}

export const prose = (text, isPlain) => clipped(text, isPlain ? (shown) => h("p.text", shown) : markdown);
export const output = (text) => clipped(text, (shown) => h("pre", shown));

function attachment({ media_type, name, size, url }, source) {
  const about = [name, media_type, size && bytes(size)].filter(Boolean).join(" · ");
  const caption = h("figcaption", icon("file"), h("span", about));
  if (url) caption.append(link(url, url));
  if (!source || !size) return h("figure.file", caption);
  const saveAs = name || `file.${media_type.split("/")[1]}`;
  caption.append(h("button.link", { type: "button", onclick: () => download("file", source, saveAs) }, "Download"));
  const kind = media_type.split("/")[0];
  return h("figure.file", ["image", "audio"].includes(kind) && player(kind, about, source), caption);
}

/** It is fetched once it comes into view. Its frame has its size already, so that nothing below it moves. */
function player(kind, about, source) {
  const frame = h(`div.${kind}`);
  const observer = new IntersectionObserver(async (changes) => {
    if (!changes.some((change) => change.isIntersecting)) return;
    observer.disconnect();
    try {
      const src = await dataUrl(await requestBlob("file", source));
      const enlarge = { type: "button", title: "Enlarge or shrink", onclick: () => frame.classList.toggle("whole") };
      fill(frame, kind === "audio" ? h("audio", { src, controls: "" }) : h("button", enlarge, h("img", { src, alt: about })));
    } catch (error) {
      fill(frame, h("p.problem", error.message));
    }
  });
  observer.observe(frame);
  return frame;
}

/** Unlike an object URL, it is freed with its element. */
function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result) });
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}
