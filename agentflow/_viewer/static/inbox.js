// The open questions of all runs.

import { poll, request } from "./api.js";
import { h, keyedList, setAttribute, setText } from "./dom.js";
import { ago, counted } from "./format.js";
import { messageBody } from "./messages.js";
import { emptyState, icon } from "./parts.js";
import { answerForm, questionBody } from "./question.js";
import { linkTo } from "./route.js";

export class Inbox {
  #link;
  #isOpen = false;
  #readOnly = false;
  #note = h("p.muted");
  #cards = h("div.questions");
  #empty = emptyState("inbox", "Nothing to answer", "Questions and tool calls that wait for a person appear here.");
  #show = keyedList(
    this.#cards,
    ({ run, scope, id }) => JSON.stringify([run, scope, id]),
    (question) => createCard(question, this.#readOnly),
    (card, question) => setText(card.querySelector(".age"), ago(question.asked_at)),
  );
  element = h("section.inbox", h("header", h("h1", "Inbox"), this.#note), this.#empty, this.#cards);

  constructor(link, badge) {
    this.#link = link;
    this.#empty.hidden = true;
    link.prepend(icon("inbox"));
    this.polling = poll(async () => {
      const { questions, more, read_only } = await request("inbox");
      this.#readOnly = read_only;
      badge.hidden = questions.length === 0;
      setText(badge, `${questions.length}${more ? "+" : ""}`);
      if (this.#isOpen) this.#draw(questions, more);
      return this.#isOpen ? 1000 : 2000;
    });
  }

  setOpen(isOpen) {
    this.#isOpen = isOpen;
    setAttribute(this.#link, "aria-current", isOpen && "page");
    if (isOpen) this.polling.now();
  }

  #draw(questions, more) {
    const open = counted(questions.length, "open question");
    setText(this.#note, more ? `The oldest ${open}. More follow as you answer.` : `${open}, oldest first`);
    this.#note.hidden = questions.length === 0;
    this.#empty.hidden = questions.length > 0;
    this.#show(questions);
  }
}

function createCard(question, readOnly) {
  const { run, scope, messages } = question;
  const link = h("a.clip", { href: linkTo(question) }, h("bdi", run), " / ", h("bdi", question.chat_name));
  const earlier = messages.map((message) => h("div.said", h("strong", message.name), messageBody(message)));
  const context = h("details.context", { open: question.kind !== "approval" }, h("summary", "What led to it"), earlier);
  return h(
    "article.card",
    h("header", link, scope && h("span.tag.clip", scope), h("span.age")),
    messages.length > 0 && context,
    h("div.question", questionBody(question), answerForm({ run, scope }, question, readOnly)),
  );
}
