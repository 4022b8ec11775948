// When each chat ran, and on what. Only the rows in view exist, so the number of chats does not matter.

import { fill, h, keyedList, setAttribute, setText, styled } from "./dom.js";
import { duration, statusInWords } from "./format.js";
import { dot, shortened } from "./parts.js";
import { change, currentRoute } from "./route.js";
import { timeScale } from "./time-scale.js";

const ROW = 30;
const SPARE_ROWS = 6;
const STEP_NAMES = { model: "Model", tool: "Tool", wait: "Person", retry: "Retry" };
const percent = (share) => `${(share * 100).toFixed(3)}%`;

export class Timeline {
  #choose;
  #model = null;
  #chosen = null;
  #scale = null;
  #critical = new Set();
  #listed = [];
  #search = h("input", {
    type: "search",
    placeholder: "Find a chat",
    "aria-label": "Find a chat by name, first message, agent or status",
  });
  #onlyCritical = h("input", { type: "checkbox" });
  #axis = h("div.axis", { "aria-hidden": true });
  #none = h("p.none", { hidden: true }, "No chat matches.");
  #rows = h("div.rows");
  #frame = h("div.scrolls", { role: "listbox", "aria-label": "Chats", tabindex: 0 }, this.#rows);
  #show = keyedList(
    this.#rows,
    ([chat]) => chat,
    ([chat]) => this.#createRow(chat),
    (row, item) => this.#update(row, ...item),
  );
  #keys = Object.entries(STEP_NAMES).map(([kind, name]) => h("span.key", { "data-kind": kind }, name));
  tools = h("div.tools", h("label", this.#onlyCritical, "Critical path only"), this.#search);
  element = h(
    "div.timeline",
    this.#axis,
    this.#none,
    this.#frame,
    h("footer", this.#keys, h("span.key.critical-key", "Critical path")),
  );

  constructor(choose) {
    this.#choose = choose;
    this.tools.addEventListener("input", () =>
      change({ find: this.#search.value || null, critical: this.#onlyCritical.checked ? 1 : null }),
    );
    this.#frame.addEventListener("scroll", () => this.#drawRows());
    this.#frame.addEventListener("keydown", (event) => this.#step(event));
    new ResizeObserver(() => this.#model && this.#drawRows()).observe(this.#frame);
  }

  draw(model, chosen) {
    const hasMoved = chosen !== this.#chosen;
    const { find, critical } = currentRoute();
    if (this.#search.value !== (find ?? "")) this.#search.value = find ?? "";
    this.#onlyCritical.checked = critical !== null;
    const sought = this.#search.value.trim().toLowerCase();
    const matches = (chat) =>
      [chat.name, chat.caption, chat.sender, chat.recipient, statusInWords(chat.status)].join("\n").toLowerCase().includes(sought);
    this.#model = model;
    this.#chosen = chosen;
    this.#scale = timeScale(model);
    this.#critical = new Set(model.critical);
    this.#listed = (this.#onlyCritical.checked ? model.critical : model.chats).filter(matches);
    this.#none.hidden = this.#listed.length > 0;
    styled(this.#rows, { height: `${this.#listed.length * ROW}px` });
    this.#drawAxis();
    if (hasMoved) this.#reveal(this.#listed.indexOf(chosen));
    this.#drawRows();
  }

  #drawAxis() {
    const { at, ticks, folds } = this.#scale;
    const width = this.#axis.clientWidth;
    const isUnderFold = ({ place }) => folds.some((fold) => place > at(fold.start) - 44 / width && place < at(fold.end));
    const legible = ticks(Math.max(2, width / 64)).filter((tick) => !isUnderFold(tick));
    const marks = legible.map(({ seconds, place }) =>
      styled(h("span.tick", seconds ? duration(seconds) : "0"), { left: percent(place) }),
    );
    const bands = folds.map((fold) => this.#placed(h("span.fold", h("span", duration(fold.end - fold.start))), fold));
    fill(this.#axis, marks, bands);
  }

  #drawRows() {
    const { scrollTop, clientHeight } = this.#frame;
    const first = Math.max(0, Math.floor(scrollTop / ROW) - SPARE_ROWS);
    const inView = this.#listed.slice(first, first + Math.ceil(clientHeight / ROW) + 2 * SPARE_ROWS);
    this.#show(inView.map((chat, offset) => [chat, first + offset]));
    setAttribute(this.#frame, "aria-activedescendant", inView.includes(this.#chosen) && `row-${this.#chosen.index}`);
  }

  #createRow(chat) {
    const name = shortened(chat.name);
    return h("div.row", { role: "option", onclick: () => this.#choose(chat) }, dot(), name, h("div.track"), h("small"));
  }

  #update(row, chat, position) {
    const [, , track, took] = row.children;
    const isCritical = this.#critical.has(chat);
    const attributes = {
      id: `row-${chat.index}`,
      title: [chat.name, chat.caption].filter(Boolean).join("\n"),
      "data-status": chat.status,
      "data-critical": isCritical,
      "aria-label": `${chat.name}, ${statusInWords(chat.status)}${isCritical ? ", on the critical path" : ""}`,
      "aria-selected": String(chat === this.#chosen),
      "aria-posinset": position + 1,
      "aria-setsize": this.#listed.length,
    };
    for (const [name, value] of Object.entries(attributes)) setAttribute(row, name, value);
    styled(row, { top: `${position * ROW}px` });
    const bars = this.#model.spansOf(chat).map((span) => this.#placed(h("span.bar"), span));
    setText(took, chat.start === null ? chat.status.replace("blocked", "skipped") : duration(chat.seconds));
    fill(track, bars, this.#steps(chat, chat.status === "interrupted" ? chat.lastSign : this.#model.endOf(chat)));
  }

  /** Steps too close together to tell apart are drawn once. */
  #steps(chat, end) {
    const apart = new Map(
      chat.steps.map((step) => [`${step.kind} ${Math.round(this.#scale.at(step.start) * 300)}`, step]),
    );
    return [...apart.values()].map((step) =>
      this.#placed(h("span.step", { "data-kind": step.kind }), { start: step.start, end: step.end ?? end }),
    );
  }

  #placed(element, { start, end }) {
    const { at } = this.#scale;
    return styled(element, { left: percent(at(start)), width: percent(at(end) - at(start)) });
  }

  #reveal(position) {
    const { scrollTop, clientHeight } = this.#frame;
    if (position < 0) return;
    this.#frame.scrollTop = Math.min(Math.max(scrollTop, (position + 1) * ROW - clientHeight), position * ROW);
  }

  #step(event) {
    const move = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, Home: -Infinity, End: Infinity }[event.key];
    if (!move || !this.#listed.length) return;
    event.preventDefault();
    const position = Math.min(Math.max(this.#listed.indexOf(this.#chosen) + move, 0), this.#listed.length - 1);
    this.#choose(this.#listed[position]);
  }
}
