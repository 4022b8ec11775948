// The open questions of all runs. New cards go to the end and settled ones stay, so no card moves by itself.

import { poll, request } from "./api.js";
import { h, setAttribute, setText } from "./dom.js";
import { ago, counted } from "./format.js";
import { messageBody } from "./messages.js";
import { emptyState, icon } from "./parts.js";
import { QuestionCard } from "./question.js";
import { linkTo, linkToPage } from "./route.js";

const keyOf = ({ run, scope, id }) => JSON.stringify([run, scope, id]);

export class Inbox {
  #link;
  #isOpen = false;
  #shown = new Map();
  #note = h("p.muted.clip");
  #clear = h("button.button", { type: "button", disabled: true, onclick: () => this.#remove(() => true) }, "Clear settled");
  #cards = h("div.questions");
  #empty = emptyState("inbox", "Nothing to answer", "Questions and tool calls that wait for a person appear here.");
  element = h("section.inbox", h("header", h("h1", "Inbox"), this.#clear, this.#note), this.#empty, this.#cards);

  constructor(link, badge) {
    this.#link = link;
    this.#empty.hidden = true;
    link.prepend(icon("inbox"));
    this.polling = poll(async () => {
      const { questions, more, read_only } = await request("inbox");
      badge.hidden = questions.length === 0;
      setText(badge, `${questions.length}${more ? "+" : ""}`);
      if (this.#isOpen) await this.#draw(questions, more, read_only);
      return this.#isOpen ? 1000 : 2000;
    });
  }

  setOpen(isOpen) {
    const hasOpened = isOpen && !this.#isOpen;
    this.#isOpen = isOpen;
    setAttribute(this.#link, "href", linkToPage({ inbox: "" }));
    setAttribute(this.#link, "aria-current", isOpen && "page");
    if (!hasOpened) return;
    for (const { card } of this.#shown.values()) card.restoreDraft();
    this.#remove((card) => !card.hasDraft);
    this.polling.now();
  }

  /** Takes away those settled cards that pass the test. */
  #remove(test) {
    for (const [key, { card, element }] of this.#shown) {
      if (card.isOpen || !test(card)) continue;
      element.remove();
      this.#shown.delete(key);
    }
    this.polling.now();
  }

  async #draw(questions, more, readOnly) {
    const open = new Set(questions.map(keyOf));
    for (const question of questions) {
      if (this.#shown.has(keyOf(question))) continue;
      const added = createEntry(question, readOnly);
      this.#shown.set(keyOf(question), added);
      this.#cards.append(added.element);
    }
    const lookUps = [];
    for (const [key, { question, card, element }] of this.#shown) {
      if (open.has(key)) card.open();
      else lookUps.push(card.lookUp());
      setText(element.querySelector(".age"), ago(question.asked_at));
      setAttribute(element.querySelector("a"), "href", linkTo(question));
    }
    const count = counted(questions.length, "open question");
    setText(this.#note, more ? `The oldest ${count}. More follow as you answer.` : count);
    this.#empty.hidden = this.#shown.size > 0;
    await Promise.all(lookUps);
    this.#clear.disabled = [...this.#shown.values()].every(({ card }) => card.isOpen);
  }
}

function createEntry(question, readOnly) {
  const { run, scope, flow, messages } = question;
  const card = new QuestionCard({ run, scope }, question, readOnly);
  const link = h("a.clip", h("bdi", run), " / ", h("bdi", question.chat_name));
  const earlier = messages.map((message) => h("div.said", h("strong", message.name), messageBody(message)));
  const isOpen = question.kind !== "approval" && !question.calls.length;
  const element = h(
    "article.card",
    h("header", link, flow && h("small.clip", `Flow ${flow}`), scope && h("span.tag.clip", scope), h("span.age")),
    messages.length > 0 && h("details.context", { open: isOpen }, h("summary", "What led to it"), earlier),
    card.element,
  );
  return { question, card, element };
}
