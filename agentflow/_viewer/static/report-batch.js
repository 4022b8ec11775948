// A batch as a table, with a line for each row that has begun.

import { request } from "./api.js";
import { h } from "./dom.js";
import { count, counted, exactDollars, duration } from "./format.js";
import { changed, choices, figures, form, pager, reportLink, statusPill, table } from "./report-parts.js";
import { linkTo, linkToPage } from "./route.js";

const SHORT_CELL = 20;
const LONG_CELL = 240;

export const batch = {
  title: ({ id }) => `Rows of ${id ?? ""}`,

  controls({ key, q, show = "", sort = "" }) {
    if (key) return h("a.link", { href: changed({ key: null }) }, "Show all rows");
    const box = h("input", { type: "search", name: "q", value: q, "aria-label": "Text in a row" });
    box.placeholder = "Text in a row";
    return [
      form((fields) => changed({ q: fields.q.trim(), start: null }), box, h("button.button", "Filter")),
      choices("Status", "show", show, [["", "All"], ["done", "Done"], ["failed", "Failed"], ["pending", "Pending"]]),
      choices("Order", "sort", sort, [["", "In order"], ["usd", "Dearest first"], ["seconds", "Slowest first"]]),
    ];
  },

  load: ({ id, scope, key, q, show, sort, start }) => request("batch", { id, scope, key, q, show, sort, start }),
  /** A large batch takes longer to read, so it is asked for less often. */
  refreshAfter: ({ run }) => Math.max(run.status === "running" ? 3000 : 30_000, run.chat_count),

  draw({ run, statuses, inputs, outputs, columns_left_out, rows, paging }) {
    const where = { run: run.run_id, scope: run.scope };
    const isLong = (index) => rows.some((row) => [...row.inputs, ...row.outputs][index].length > SHORT_CELL);
    const kindOf = (index) => (isLong(index) ? "field wide" : "field");
    const columns = [
      { name: "Row" },
      { name: "Status" },
      ...[...inputs, ...outputs.map((name) => `→ ${name}`)].map((name, index) => ({ name, kind: kindOf(index) })),
      { name: "Cost", kind: "number" },
      { name: "Time", kind: "number" },
    ];
    const line = (row) => [
      h("a.link.text", { href: linkToPage({ ...where, row: row.prefix }) }, row.key),
      h("div", statusPill(row.status), row.error && h("div.problem.row-error", cell(row.error))),
      ...[...row.inputs, ...row.outputs].map(cell),
      exactDollars(row.usd, row.unpriced_calls),
      duration(row.seconds),
    ];
    const { done = 0, failed = 0, pending = 0 } = statuses;
    const cost = exactDollars(run.usd, run.unpriced_calls);
    return [
      h(
        "p.title",
        statusPill(run.status),
        h("a.link", { href: linkTo(where) }, "Open the run"),
        h("a.link", { href: reportLink({ report: "compare", id: run.run_id, scope: run.scope }) }, "Compare"),
      ),
      figures({ Done: count(done), Failed: count(failed), Pending: count(pending), Cost: cost }),
      rows.length ? table("Rows", columns, rows.map(line)) : h("p.none", "There is no such row."),
      columns_left_out > 0 && h("p.muted", `The table leaves out ${counted(columns_left_out, "column")}.`),
      pager(paging),
    ];
  },
};

function cell(text) {
  if (text.length <= LONG_CELL) return h("p.text", text);
  const more = h("button.link", { type: "button", onclick: () => shown.replaceChildren(text) }, "Show all");
  const shown = h("p.text", `${text.slice(0, LONG_CELL)}… `, more);
  return shown;
}
