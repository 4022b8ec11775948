// A run's name, status and totals.

import { Controls } from "./controls.js";
import { fill, h, setAttribute, setText, styled } from "./dom.js";
import { count, counted, duration, exactDollars, moment, statusInWords } from "./format.js";
import { icon, pill, setPill } from "./parts.js";
import { reportLink } from "./report-parts.js";
import { reportsOf } from "./reports.js";
import { linkTo } from "./route.js";
import { FLOW_KEY } from "./run-model.js";

const SHARES = ["done", "failed", "blocked", "skipped", "cancelled", "interrupted", "waiting", "queued", "running", "pending"];
const CRASHED = "The process that ran this is gone. The run can be resumed from where it stopped.";
const queued = (flow) => `No process is at work on this run. It goes on when a Runtime with the flow ${flow}, or one of its workers, takes it up.`;

export class RunHeader {
  #name = h("h1.clip");
  #status = pill();
  #about = h("p.muted.text");
  #figures = Object.fromEntries(
    ["Chats done", "Elapsed", "Cost", "Tokens", "Model calls"].map((name) => [name, h("dd")]),
  );
  #shares = SHARES.map((status) => h("span", { "data-status": status }));
  #problem = h("span");
  #failedRows = h("a.link");
  #banner = h("p.banner", { tabindex: 0 }, icon("alert"), h("span", this.#problem, " ", this.#failedRows));
  #tally = h("p.tally");
  #reports = h("p.run-reports");
  #slowest = h("a.link.clip");
  #dearest = h("a.link.clip");
  #value = h("a.link", "The flow's value");
  #address;
  #controls;

  constructor(address) {
    this.#address = address;
    this.#controls = new Controls(address);
    const figures = Object.entries(this.#figures).map(([name, value]) => h("div", h("dt", name), value));
    this.element = h(
      "header.run-header",
      h("div.title", this.#name, this.#status, this.#controls.buttons),
      this.#about,
      this.#reports,
      h(
        "div.card",
        h("dl.figures", figures),
        h("div.shares", { "aria-hidden": true }, this.#shares),
        h("div.outliers", this.#tally, this.#slowest, this.#dearest, this.#value),
      ),
      this.#banner,
      this.#controls.doubts,
    );
  }

  draw(model) {
    const { run_id, status, flow, scope, session, created_at, error, usd, tokens, calls } = model.summary;
    const having = (wanted) => model.chats.filter((chat) => chat.status === wanted).length;
    const labels = Object.entries({ Flow: model.plan.flow, Scope: scope, Session: session, Started: moment(created_at) });
    setText(this.#name, run_id);
    setAttribute(this.#name, "title", run_id);
    setPill(this.#status, status);
    if (!this.#reports.firstChild) fill(this.#reports, reportsOf(model.summary, model.plan.is_batch));
    setText(
      this.#about,
      labels
        .filter(([, value]) => value)
        .map((pair) => pair.join(" "))
        .join("  ·  "),
    );
    setText(this.#figures["Chats done"], `${count(having("done"))} / ${count(model.chats.length)}`);
    setText(this.#figures.Elapsed, duration(model.end - model.start));
    setText(this.#figures.Cost, exactDollars(usd, model.summary.unpriced_calls));
    setText(this.#figures.Tokens, count(tokens));
    setText(this.#figures["Model calls"], count(calls));
    this.#shares.forEach((share, index) => styled(share, { "flex-grow": having(SHARES[index]) }));
    const unfinished = SHARES.filter((share) => share !== "done" && having(share));
    const tallies = unfinished.map((share) => `${count(having(share))} ${statusInWords(share)}`);
    // A row can fail in the flow's own code, with no chat to show for it.
    if (model.failedRows && status === "failed") tallies.unshift(counted(model.failedRows, "failed row"));
    setText(this.#tally, tallies.join(" · "));
    this.#drawOutliers(model);
    setText(this.#problem, { crashed: CRASHED, queued: queued(flow) }[status] ?? error ?? "");
    this.#banner.classList.toggle("calm", status === "queued");
    this.#controls.draw(model);
    this.#failedRows.hidden = !(model.plan.is_batch && status === "failed");
    setText(this.#failedRows, this.#failedRows.hidden ? "" : "Show the failed rows");
    setAttribute(this.#failedRows, "href", reportLink({ report: "batch", id: run_id, scope, show: "failed" }));
    // A call in doubt has a card of its own, which says the same and has the buttons.
    const hasCard = error?.startsWith("ToolInDoubt") && model.inDoubt.length > 0;
    this.#banner.hidden = !this.#problem.textContent || Boolean(hasCard);
  }

  #drawOutliers({ chats, others, plan, summary }) {
    // A `for_each` entry lasts as long as its items, which say more.
    const rivals = [...chats, ...others].filter((chat) => !chat.items.length);
    const point = (link, label, key, inWords) => {
      const top = rivals.reduce((best, chat) => (chat[key] > (best?.[key] ?? 0) ? chat : best), null);
      link.hidden = !top || rivals.length < 2;
      if (link.hidden) return;
      setText(link, `${label}, ${inWords(top)}: ${top.name}`);
      setAttribute(link, "title", top.caption);
      setAttribute(link, "href", linkTo({ ...this.#address, chat: top.key }));
    };
    point(this.#slowest, "Slowest", "seconds", (chat) => duration(chat.seconds));
    point(this.#dearest, "Dearest", "usd", (chat) => exactDollars(chat.usd, chat.unpriced));
    this.#value.hidden = !plan.is_flow || summary.status !== "done";
    setAttribute(this.#value, "href", linkTo({ ...this.#address, chat: FLOW_KEY }));
  }
}
