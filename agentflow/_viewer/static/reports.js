// Shows the report that the address names. Each has a `title`, may have `controls`, and can `load` and `draw` its data.

import { poll } from "./api.js";
import { fill, h, setAttribute } from "./dom.js";
import { batch } from "./report-batch.js";
import { compare } from "./report-compare.js";
import { reportLink, reportQuery } from "./report-parts.js";
import { search } from "./report-search.js";
import { session } from "./report-session.js";
import { spending } from "./report-spending.js";

const REPORTS = new Map(Object.entries({ search, session, batch, compare, spending }));
const IN_SIDEBAR = { search: "Search", spending: "Spending", compare: "Compare" };
const NEVER = 2 ** 31 - 1;

export class Reports {
  element = h("div.report");
  links = h("div.report-links", Object.values(IN_SIDEBAR).map((name) => h("a", name)));
  /** Null while the address names no report. */
  title = null;
  #address = null;
  #polling = null;

  constructor() {
    addEventListener("reload-report", () => this.#polling?.now());
  }

  show() {
    const { status, page, ...query } = reportQuery();
    const report = REPORTS.get(query.report);
    Object.keys(IN_SIDEBAR).forEach((name, index) => {
      setAttribute(this.links.children[index], "href", reportLink({ report: name }));
      setAttribute(this.links.children[index], "aria-current", name === query.report && "page");
    });
    const address = JSON.stringify(query);
    if (address !== this.#address) {
      this.#address = address;
      this.#polling?.stop();
      this.#polling = report && this.#open(report, query);
    }
    this.title = report?.title(query) ?? null;
  }

  #open(report, query) {
    const body = h("div.report-body", { "aria-busy": "true" }, h("p.none", "Loading…"));
    const controls = () => [...this.element.querySelectorAll(".report-controls :is(a, input, button)")];
    const focused = controls().indexOf(document.activeElement);
    fill(this.element, h("h1.text", report.title(query)), h("div.report-controls", report.controls?.(query)), body);
    controls()[focused]?.focus();
    this.element.parentElement?.scrollTo(0, 0);
    let drawn;
    const draw = (data) => {
      // Drawing the same data again would take the reader's selection and focus away.
      const text = JSON.stringify(data ?? null);
      if (text === drawn) return;
      drawn = text;
      fill(body, data?.refusal ? h("p.banner", { role: "alert" }, data.refusal) : data && report.draw(data, query));
    };
    return poll(async () => {
      let data;
      try {
        data = await report.load(query, draw);
      } catch (error) {
        if (!(error.status < 500)) throw error;
        data = { refusal: error.message };
      }
      draw(data);
      body.ariaBusy = "false";
      return (!data?.refusal && report.refreshAfter?.(data)) || NEVER;
    });
  }
}

/** The reports that are about this run, for its header. */
export function reportsOf({ run_id, scope, session }, isBatch) {
  const link = (text, query) => h("a.link", { href: reportLink({ ...query, scope }) }, text);
  return [
    isBatch && link("Rows as a table", { report: "batch", id: run_id }),
    session && link("Whole session", { report: "session", session }),
    link("Compare with another run", { report: "compare", id: run_id }),
  ];
}
