// One run, live: its figures, its graph, the tabs below that, and the chosen chat.

import { poll, request } from "./api.js";
import { ChatTable } from "./chat-table.js";
import { ChatView } from "./chat-view.js";
import { fill, h } from "./dom.js";
import { Graph } from "./graph.js";
import { emptyState } from "./parts.js";
import { linkTo, runKey } from "./route.js";
import { RunHeader } from "./run-header.js";
import { FLOW_KEY, RunModel } from "./run-model.js";
import { Costs, Inputs, Tabs } from "./tabs.js";
import { Timeline } from "./timeline.js";

export class RunView {
  element = h("div.run");
  #address;
  #model = new RunModel();
  #parts = null;
  #route = null;
  #suggested = null;
  #chatView = null;
  #shown = [];

  constructor({ run, scope }) {
    this.#address = { run, scope };
    this.key = runKey(this.#address);
    this.polling = poll(() => this.#refresh());
  }

  close() {
    this.polling.stop();
    this.#reset();
  }

  select(route) {
    this.#route = route;
    if (this.#parts) this.#draw();
  }

  async #refresh() {
    const model = this.#model;
    let page;
    try {
      const wholes = { ledger: model.agreesWithLedger ? null : 1, plan: model.isCatchingUp ? 1 : null };
      page = await request("run", { ...this.#address, after: model.after, ...wholes });
    } catch (error) {
      if (error.status !== 404) throw error;
      this.#reset(emptyState("alert", "Run not found", error.message));
      return 2000;
    }
    if (model !== this.#model) return 0;
    if (model.summary && model.summary.created_at !== page.summary.created_at) {
      this.#reset(); // it was deleted, and its id used again
      return 0;
    }
    model.absorb(page);
    if (page.more) return 0;
    this.#parts ??= this.#build();
    this.#draw();
    return model.isLive ? 500 : 2000;
  }

  #reset(content) {
    this.#chatView?.close();
    this.#model = new RunModel();
    this.#parts = this.#chatView = this.#suggested = null;
    fill(this.element, content);
  }

  #build() {
    const choose = (chat) => location.assign(linkTo({ ...this.#address, chat: chat.key }));
    const panels = {
      Timeline: new Timeline(choose),
      Chats: new ChatTable(this.#address),
      Cost: new Costs(this.#address),
      Inputs: new Inputs(),
    };
    const views = [new RunHeader(this.#address), new Graph(choose), new Tabs(panels)];
    const side = h("aside.side", { "aria-label": "Transcript" });
    fill(
      this.element,
      h(
        "div.overview",
        views.map((view) => view.element),
      ),
      side,
    );
    return { views, side };
  }

  #draw() {
    const model = this.#model;
    const { views, side } = this.#parts;
    this.#suggested ??= mostTelling(model)?.key;
    const { chat, row, view: shownAs, call } = this.#route;
    const firstOfRow = row && model.chats.find(({ name }) => name.startsWith(row));
    const wanted = chat ?? firstOfRow?.key ?? null;
    const chosen = model.byKey.get(wanted ?? this.#suggested);
    // On a narrow screen, a chat that the address names covers the run.
    this.element.classList.toggle("has-chat", wanted !== null);
    this.element.classList.toggle("is-one-chat", model.chats.length === 1 && !model.plan.is_flow && !model.plan.is_batch);
    for (const view of views) view.draw(model, chosen);
    const shown = chosen ? [chosen, shownAs, call] : [wanted];
    if (!side.firstChild || shown.some((part, index) => part !== this.#shown[index])) {
      this.#shown = shown;
      this.#chatView?.close();
      this.#chatView = chosen ? new ChatView(this.#address, model, chosen, this.#route) : null;
      fill(side, this.#chatView?.element ?? this.#noChat(wanted));
    }
    this.#chatView?.draw();
  }

  #noChat(wanted) {
    if (wanted === null) return emptyState("chat", "No chat to show", "Choose one from the graph.");
    const back = h("a.link", { href: linkTo(this.#address) }, "Show the whole run");
    return emptyState("alert", "Chat not found", "This run has no chat ", h("code", wanted), ". ", back);
  }
}

function mostTelling({ chats, critical, byKey }) {
  const first = (status) => chats.find((chat) => chat.status === status);
  return first("waiting") ?? first("failed") ?? byKey.get(FLOW_KEY) ?? critical.at(-1) ?? chats[0];
}
