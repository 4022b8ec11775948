// The chosen chat: its totals, and its transcript or its model calls as they grow.

import { poll, request } from "./api.js";
import { Calls } from "./calls.js";
import { fill, h, keyedList, setAttribute, setText } from "./dom.js";
import { count, counted, duration, exactDollars, statusInWords } from "./format.js";
import { output, prose } from "./messages.js";
import { avatar, emptyState, fieldList, pill, setPill } from "./parts.js";
import { change, linkTo } from "./route.js";
import { Transcript } from "./transcript.js";

const VIEWS = { Messages: null, "Plain text": "text", "Model calls": "calls" };
const MOST_LINKS = 50;

export class ChatView {
  #address;
  #query;
  #model;
  #transcript;
  #calls;
  #polling;
  #listening;
  #after = 0;
  #isWatched = false;
  #hasQuestion = false;
  #status = pill();
  #facts = h("p.muted.clip");
  #back = h("a.back.link", "‹ The whole run");
  #related = h("div.related");
  #relatedAs = null;
  #flow = h("div.flow");
  #replies = h("div.replies", { "aria-live": "off" });
  #showReplies = keyedList(
    this.#replies,
    (reply) => reply.call_id,
    ({ agent }) => h("article.live", avatar(agent), h("div.body", h("header", h("strong", agent), " is writing"), h("p.text"))),
    (article, { text }) => setText(article.querySelector(".text"), text),
  );
  #empty = emptyState("chat", "Not started", "Its messages appear here as they are sent.");

  constructor(address, model, chat, { view, call }) {
    Object.assign(this, { chat, view, call });
    this.#address = address;
    this.#query = { ...address, chat: chat.key };
    this.#model = model;
    this.#transcript = new Transcript(address, chat.key, { readOnly: model.readOnly, isPlain: view === "text" });
    this.#transcript.element.prepend(this.#related);
    this.#transcript.element.append(this.#replies, this.#flow, this.#empty);
    this.#calls = view === "calls" ? new Calls(this.#query, call) : null;
    this.#empty.hidden = true;
    const title = h("div.title", h("h2.text", chat.name), this.#status);
    const pair = chat.sender && h("p.clip", h("bdi", chat.sender), h("span.muted", " → "), h("bdi", chat.recipient));
    const views = Object.entries(VIEWS).map(([name, value]) => {
      const onclick = () => change({ view: value, call: null });
      return h("button", { type: "button", "aria-pressed": String(value === view), onclick }, name);
    });
    const header = h("header", this.#back, title, pair, this.#facts, h("div.tabs", views));
    this.element = h("div.chat", header, (this.#calls ?? this.#transcript).element);
    this.#polling = poll(() => this.#catchUp());
    this.#listening = poll(() => this.#listen());
  }

  close() {
    this.#polling.stop();
    this.#listening.stop();
  }

  draw() {
    const { chat } = this;
    const facts = [
      chat.start !== null && duration(chat.seconds),
      counted(chat.calls, "model call"),
      chat.retries && `${chat.retries} retried`,
      exactDollars(chat.usd, chat.unpriced),
    ];
    setPill(this.#status, chat.status);
    setText(this.#facts, facts.filter(Boolean).join(" · "));
    setAttribute(this.#back, "href", linkTo(this.#address));
    this.#follow(() => this.#drawRelated());
    if (this.#after < this.#model.after) this.#polling.now();
  }

  async #catchUp() {
    if (this.#after && this.#after >= this.#model.after) return 60_000;
    if (this.#calls) {
      this.#after = await this.#calls.refresh();
      return 60_000;
    }
    const page = await request("chat", { ...this.#query, after: this.#after });
    this.#after = page.after;
    this.#follow(() => {
      for (const entry of page.entries) this.#transcript.add(entry);
      if (page.entries.some(({ type }) => type === "cost" || type === "retry")) this.#showReplies([]);
      if (page.flow) fill(this.#flow, flowParts(page.flow, this.view === "text"));
    }, !page.more);
    this.#empty.hidden = !this.#transcript.isEmpty || Boolean(page.flow);
    return page.more ? 0 : 60_000;
  }

  /** Shows the replies that models are still writing. Only a Runtime passes its tokens on. */
  async #listen() {
    const isWriting = this.#model.summary.flow && this.chat.status === "running" && !this.#calls;
    const replies = isWriting ? await request("replies", this.#query) : [];
    const unfinished = replies.filter((reply) => !this.#transcript.hasEnded(reply.call_id));
    if (unfinished.length || this.#replies.firstChild) this.#follow(() => this.#showReplies(unfinished));
    return 250;
  }

  /** The chats that explain this one: those whose failure skipped it, its `for_each` entry, or its items. */
  #drawRelated() {
    const { causes, entry, items } = this.chat;
    const state = JSON.stringify([entry?.key, [...causes, ...items].map(({ key, status, usd, caption }) => [key, status, usd, caption])]);
    if (state === this.#relatedAs) return;
    this.#relatedAs = state;
    const link = (chat) => h("a.link", { href: linkTo({ ...this.#address, chat: chat.key }) }, chat.name);
    const facts = (chat) => ` · ${statusInWords(chat.status)} · ${exactDollars(chat.usd, chat.unpriced)}`;
    const item = (chat) => h("li", link(chat), facts(chat), h("p.muted.clip", chat.caption));
    const paid = exactDollars(items.reduce((sum, chat) => sum + chat.usd, 0), items.some((chat) => chat.unpriced));
    fill(
      this.#related,
      causes.slice(0, MOST_LINKS).map((chat) => h("p", "Skipped because ", link(chat), " failed.")),
      entry && h("p", "An item of ", link(entry), "."),
      items.length > 0 && [h("h3", `${counted(items.length, "item")} · ${paid}`), h("ul", items.slice(0, MOST_LINKS).map(item))],
      items.length > MOST_LINKS && h("p.muted", `The Chats tab has the other ${count(items.length - MOST_LINKS)}.`),
    );
  }

  /**
   * A chat that was done when it was opened is read from the top. In any other, a reader at the end stays there,
   * except beside an open question, whose buttons must not move.
   */
  #follow(grow, isCaughtUp = this.#after >= this.#model.after) {
    const frame = this.#transcript.element;
    const wasAtEnd = frame.scrollHeight - frame.scrollTop - frame.clientHeight < 8;
    const height = frame.scrollHeight;
    grow();
    this.#transcript.settle(this.#model, !this.#model.isLive || this.chat.outcome !== null, isCaughtUp);
    this.#isWatched ||= this.chat.status !== "done";
    const { hasOpenQuestion } = this.#transcript;
    const mayMove = wasAtEnd && this.#isWatched && !(this.#hasQuestion && hasOpenQuestion);
    if (mayMove && frame.scrollHeight !== height) frame.scrollTop = frame.scrollHeight;
    this.#hasQuestion = hasOpenQuestion;
  }
}

function flowParts({ steps, value }, isPlain) {
  const shown = value && (value.is_string ? prose(value.text, isPlain) : output(value.text));
  return [
    value && h("section.call.handed-on", h("h3", "The flow's value"), shown),
    steps.length > 0 && h("section.call", h("h3", "Steps"), fieldList(steps)),
  ];
}
