// The run's chats and what each one needs.

import { fill, h, setAttribute, setText, styled, svg } from "./dom.js";
import { count, dollars, duration, statusInWords } from "./format.js";
import { layOut } from "./layout.js";
import { dot, shortened } from "./parts.js";

const MOST_CHATS = 5000;
const MOST_LINES = 200;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export class Graph {
  #choose;
  #chats = null;
  #chosen = null;
  #layout = null;
  #nodes = [];
  #lines = Object.fromEntries(["all", "chosen", "critical"].map((name) => [name, svg("path", { class: name })]));
  #canvas = h("div.canvas", { onkeydown: (event) => this.#step(event) });
  element = h(
    "section.card.graph",
    { "aria-label": "Graph" },
    h("header", h("h2", "Graph"), h("span.key.critical-key", "Critical path")),
    h("div.scrolls", this.#canvas),
  );

  constructor(choose) {
    this.#choose = choose;
  }

  draw(model, wanted) {
    const chosen = wanted?.index == null ? null : wanted;
    if (model.chats !== this.#chats) this.#build(model.chats);
    if (!this.#layout) return;
    const { critical } = model;
    const onPath = new Set(critical);
    for (const chat of model.chats) this.#update(chat, chat === chosen, onPath.has(chat));
    if (!chosen) this.#nodes[0]?.setAttribute("tabindex", 0);
    this.#trace(
      "critical",
      critical.slice(1).map((chat, place) => [critical[place].index, chat.index]),
    );
    if (!chosen) this.#trace("chosen", []);
    else if (chosen !== this.#chosen) {
      const touching = linksOf(model.chats).filter((link) => link.includes(chosen.index));
      this.#trace("chosen", touching.length > MOST_LINES ? [] : touching);
      this.#reveal(this.#layout.boxes[chosen.index]);
    }
    this.#chosen = chosen;
  }

  #build(chats) {
    this.#chats = chats;
    this.#chosen = null;
    this.#layout = chats.length > MOST_CHATS ? null : layOut(chats);
    if (!this.#layout) {
      this.#canvas.removeAttribute("style");
      fill(this.#canvas, h("p.none", `Over ${count(MOST_CHATS)} chats are too many to draw. The timeline has all.`));
      return;
    }
    const { boxes, width, height, isDense } = this.#layout;
    const links = linksOf(chats);
    this.#nodes = chats.map((chat) => this.#createNode(chat, boxes[chat.index], isDense));
    this.#trace("all", isDense && links.length > Math.max(MOST_LINES, width / 10) ? [] : links);
    fill(this.#canvas, svg("svg", { width, height, "aria-hidden": true }, ...Object.values(this.#lines)), this.#nodes);
    styled(this.#canvas, { width: `${width}px`, height: `${height}px` });
  }

  #createNode(chat, box, isDense) {
    const options = { type: "button", onclick: () => this.#choose(chat) };
    const node = isDense
      ? h("button.node.square", options)
      : h("button.node", options, dot(), h("strong", shortened(chat.name)), h("small.clip"));
    return styled(node, { left: `${box.x}px`, top: `${box.y}px`, width: `${box.width}px`, height: `${box.height}px` });
  }

  #update(chat, isChosen, isCritical) {
    const node = this.#nodes[chat.index];
    const label = `${chat.name}, ${statusInWords(chat.status)}`;
    setAttribute(node, "data-status", chat.status);
    setAttribute(node, "data-critical", isCritical);
    setAttribute(node, "aria-label", label);
    setAttribute(node, "title", [label, chat.caption].filter(Boolean).join("\n"));
    setAttribute(node, "aria-current", isChosen);
    setAttribute(node, "tabindex", isChosen ? 0 : -1);
    if (!node.lastChild) return;
    const took = chat.start === null ? null : duration(chat.seconds);
    const facts = chat.status === "done" ? [took, dollars(chat.usd, chat.unpriced)] : [chat.status, took];
    if (chat.causes.length) facts.splice(0, 1, chat.about);
    setText(node.lastChild, facts.filter(Boolean).join(" · "));
  }

  #trace(name, links) {
    setAttribute(this.#lines[name], "d", links.map(([from, to]) => this.#layout.between(from, to)).join(""));
  }

  /** Not `scrollIntoView`, which would move the page too. */
  #reveal(box) {
    const frame = this.#canvas.parentNode;
    const within = (scroll, size, start, length) => Math.min(Math.max(scroll, start + length + 48 - size), start);
    frame.scrollLeft = within(frame.scrollLeft, frame.clientWidth, box.x, box.width);
    frame.scrollTop = within(frame.scrollTop, frame.clientHeight, box.y, box.height);
  }

  #step(event) {
    const [dx, dy] = ARROWS[event.key] ?? [];
    const { boxes } = this.#layout;
    const from = boxes[this.#nodes.indexOf(event.target)];
    if (dx === undefined || !from) return;
    event.preventDefault();
    const distances = boxes.map(({ x, y }) => {
      const ahead = (x - from.x) * dx + (y - from.y) * dy;
      const aside = Math.abs((x - from.x) * dy + (y - from.y) * dx);
      return ahead > 0 && (dx || !aside) ? ahead * 100 + aside : Infinity;
    });
    const nearest = Math.min(...distances);
    if (nearest === Infinity) return;
    const index = distances.indexOf(nearest);
    this.#nodes[index].focus();
    this.#choose(this.#chats[index]);
  }
}

const linksOf = (chats) => chats.flatMap((chat) => chat.needs.map((need) => [need, chat.index]));
