// Two runs side by side, with the words in which they differ.

import { request } from "./api.js";
import { fill, h } from "./dom.js";
import { count, counted, exactDollars, duration } from "./format.js";
import { form, marked, pager, reportLink, statusPill } from "./report-parts.js";
import { linkTo } from "./route.js";

export const compare = {
  title: () => "Compare two runs",

  controls({ id, other, scope }) {
    const recent = h("datalist", { id: "recent-runs" });
    const suggest = ({ runs }) => {
      const inScope = runs.filter((run) => !scope || run.scope === scope);
      fill(recent, inScope.map((run) => h("option", { value: run.run_id, label: run.caption || null })));
    };
    // The sidebar makes the same request, and reports it if it fails.
    request("runs").then(suggest, () => {});
    const field = (label, name, value) =>
      h("label", label, h("input", { name, value, list: recent.id, required: true, autocomplete: "off" }));
    return form(
      (fields) => reportLink({ report: "compare", ...fields }),
      field("Before", "id", id),
      field("After", "other", other),
      h("label", "Scope", h("input", { name: "scope", value: scope, placeholder: "None" })),
      h("button.button.primary", "Compare"),
      recent,
    );
  },

  load: ({ id, other, scope, start }) => id && other && request("comparison", { id, other, scope, start }),

  draw({ unit, scope, sides, same, changed, only, paging }) {
    const link = (side, one) => {
      if (one && unit === "row") return reportLink({ report: "batch", id: side.run_id, scope, key: one.name });
      return linkTo({ run: side.run_id, scope, chat: one?.chat });
    };
    const difference = (one) =>
      h(
        "section.card.difference",
        h("h2.text", `${unit === "row" ? "Row" : "Chat"} ${one.name}`),
        h("div.sides", sides.map((side) => h("a.link.text", { href: link(side, one) }, side.run_id))),
        one.changes.map(({ field, sides: [before, after] }) => [
          h("h3.muted.text", field),
          h("div.sides", marked(before, "del"), marked(after, "ins")),
        ]),
      );
    const alone = ({ count: total, names }, index) => {
      const listed = names.join(", ") + (total > names.length ? ", …" : "");
      return total > 0 && h("p.text", `${counted(total, unit)} only in ${sides[index].run_id}: ${listed}`);
    };
    return [
      h("div.sides", sides.map((side) => totals(side, link(side)))),
      h("p.verdict", `${counted(paging.total, unit)} changed, and ${count(same)} stayed the same.`),
      only.map(alone),
      changed.map(difference),
      pager(paging),
    ];
  },
};

function totals(side, href) {
  const facts = {
    Cost: exactDollars(side.usd, side.unpriced_calls),
    Tokens: count(side.tokens),
    Calls: count(side.calls),
    Reused: `${counted(side.reused_calls, "call")}, ${exactDollars(side.reused_usd)}`,
    Time: duration(side.seconds),
  };
  return h(
    "section.card.compared",
    h("div.title", h("a.link.text", { href }, side.run_id), statusPill(side.status)),
    h("dl", Object.entries(facts).map(([name, value]) => [h("dt.muted", name), h("dd", value)])),
  );
}
