// The sidebar's runs: newest first, a page at a time.

import { poll, request } from "./api.js";
import { h, keyedList, setAttribute, setText } from "./dom.js";
import { ago, counted, dollars, moment, words } from "./format.js";
import { dot, shortened } from "./parts.js";
import { change, linkTo, runKey } from "./route.js";

const STATUSES = ["running", "waiting", "done", "failed", "crashed", "over_budget", "cancelled"];
const addressOf = (run) => ({ run: run.run_id, scope: run.scope });

export class RunList {
  #cursors = [];
  #asked = null;
  #runs = [];
  #current = null;
  #filter = h(
    "select",
    { "aria-label": "Filter runs by status", onchange: ({ target }) => change({ status: target.value || null, page: null }) },
    h("option", { value: "" }, "All statuses"),
    STATUSES.map((status) => h("option", { value: status }, words(status))),
  );
  #list = h("ul.runs");
  #none = h("p.none", { hidden: true });
  #newer = h("button.button", { type: "button", onclick: () => this.#turnTo(this.#cursors.slice(0, -1)) }, "Newer");
  #older = h("button.button", { type: "button", onclick: () => this.#turnOlder() }, "Older");
  #pager = h("footer.pager", { hidden: true }, this.#newer, this.#older);
  #show = keyedList(
    this.#list,
    (run) => runKey(addressOf(run)),
    createRow,
    (row, run) => this.#updateRow(row, run),
  );
  element = h("section.run-list", h("header", h("h2", "Runs"), this.#filter), this.#none, this.#list, this.#pager);

  constructor(onNewest) {
    this.polling = poll(async () => {
      const asked = this.#asked;
      const status = this.#filter.value || null;
      const page = await request("runs", { status, before: this.#cursors.at(-1) });
      if (asked !== this.#asked) return 0;
      this.#draw(page, status);
      if (page.runs.length || !status) onNewest(page.runs[0]);
      return 1500;
    });
  }

  setCurrent(route) {
    this.#current = runKey(route);
    this.#show(this.#runs);
    const asked = JSON.stringify([route.status, route.page]);
    if (asked === this.#asked) return;
    this.#asked = asked;
    this.#filter.value = STATUSES.includes(route.status) ? route.status : "";
    this.#cursors = route.page?.match(/\d{1,15}/g)?.map(Number) ?? [];
    this.#list.scrollTop = 0;
    this.polling.now();
  }

  #turnOlder() {
    const { cursor } = this.#runs.at(-1);
    if (cursor !== this.#cursors.at(-1)) this.#turnTo([...this.#cursors, cursor]);
  }

  #turnTo(cursors) {
    change({ page: cursors.join("-") || null });
  }

  #draw({ runs, more, store, scope }, status) {
    setText(document.getElementById("store"), store);
    const limit = document.getElementById("scope");
    setText(limit, `Only the scope ${scope}`);
    setAttribute(limit, "title", `The viewer was started with --scope ${scope}.`);
    limit.hidden = scope === null;
    this.#show((this.#runs = runs));
    this.#none.hidden = runs.length > 0;
    setText(this.#none, status ? `No run is ${words(status)}.` : "Nothing here yet.");
    this.#newer.disabled = this.#cursors.length === 0;
    this.#older.disabled = !more;
    this.#pager.hidden = this.#newer.disabled && this.#older.disabled;
  }

  #updateRow(row, run) {
    const link = row.firstChild;
    const [, , cost, caption, about, age] = link.children;
    setAttribute(link, "href", linkTo(addressOf(run)));
    setAttribute(link, "data-status", run.status);
    setAttribute(link, "aria-current", runKey(addressOf(run)) === this.#current && "page");
    setText(cost, dollars(run.usd, run.unpriced_calls));
    setText(caption, run.caption);
    setAttribute(caption, "title", run.caption);
    setText(about, [words(run.status), run.scope ?? counted(run.chat_count, "chat")].join(" · "));
    setText(age, ago(run.created_at));
  }
}

function createRow(run) {
  const name = h("strong", shortened(run.run_id));
  const age = h("span.age", { title: moment(run.created_at) });
  return h("li", h("a", dot(), name, h("span.cost"), h("span.caption.clip"), h("span.about.clip"), age));
}
