// The ledger by day, and by model or scope.

import { request } from "./api.js";
import { h, styled } from "./dom.js";
import { count, dollars, exactDollars } from "./format.js";
import { changed, choices, figures, table } from "./report-parts.js";
import { linkTo } from "./route.js";

const cost = (line) => exactDollars(line.usd, line.unpriced_calls);
const tokens = (line) => line.prompt_tokens + line.completion_tokens;
const cells = (line) => [count(line.calls), count(tokens(line)), cost(line)];
const NUMBERS = ["Calls", "Tokens", "Cost"].map((name) => ({ name, kind: "number" }));

export const spending = {
  title: ({ scope }) => (scope ? `Spending of ${scope}` : "Spending"),

  controls: ({ by = "", days = "", scope }) => [
    choices("Group", "by", by, [["", "By model"], ["scope", "By scope"]]),
    choices("Period", "days", days, [["7", "7 days"], ["", "30 days"], ["90", "90 days"], ["365", "A year"]]),
    scope && h("a.link", { href: changed({ scope: null }) }, "Show all scopes"),
  ],

  load: ({ by, days, scope }) => request("spending", { by, days, scope }),
  refreshAfter: () => 30_000,

  draw({ total, groups, unlisted, drawn, days, dearest }, { by = "model" }) {
    const nameOf = ({ name }) => name ?? `No ${by}`;
    const series = [...groups.slice(0, drawn).map(nameOf), "Others"];
    const group = (one, index) => {
      const opens = by === "scope" && one.name && { href: changed({ scope: one.name, by: null }) };
      const name = opens ? h("a.link.text", opens, one.name) : h("span.text", nameOf(one));
      return [h("span.title", h(`span.swatch.series-${Math.min(index, drawn)}`), name), ...cells(one)];
    };
    const lines = groups.map(group);
    if (unlisted.count) lines.push([`${count(unlisted.count)} more`, ...cells(unlisted)]);
    const run = (one) => [h("div", h("a.link.text", { href: linkTo(one) }, one.run), h("small.text", one.caption)), ...cells(one)];
    const active = days.filter((day) => day.calls).reverse();
    return [
      figures({
        Paid: cost(total),
        "Model calls": count(total.calls),
        Tokens: count(tokens(total)),
        "Saved by caches": exactDollars(total.cached_usd),
        "Possibly billed": exactDollars(total.possibly_billed_usd),
      }),
      total.calls
        ? [
            chart(days, series),
            table("Totals", [{ name: by === "scope" ? "Scope" : "Model" }, ...NUMBERS], lines),
            table("Dearest runs", [{ name: "Dearest runs" }, ...NUMBERS], dearest.map(run)),
            table("Days", [{ name: "Day (UTC)" }, ...NUMBERS], active.map((day) => [day.day, ...cells(day)])),
          ]
        : h("p.none", "No model call was paid for in this time."),
    ];
  },
};

function chart(days, series) {
  const top = roundedUp(Math.max(...days.map((day) => day.usd)));
  const bar = (day) => {
    const parts = day.parts.map((usd, index) => ({ usd, index })).filter(({ usd }) => usd > 0);
    const title = [`${day.day}: ${cost(day)}`, ...parts.map(({ usd, index }) => `${series[index]}: ${exactDollars(usd)}`)];
    const part = ({ usd, index }) => styled(h(`span.series-${index}`), { height: `${(100 * usd) / top}%` });
    return h("div.day", { title: title.join("\n") }, parts.map(part));
  };
  return h(
    "div.card.spending-chart",
    { role: "img", "aria-label": "Dollars paid on each day. The tables below hold the figures." },
    h("div.amounts", [top, top / 2, 0].map((usd) => h("small", dollars(usd)))),
    h("div.days", days.map(bar)),
    h("div.dates", h("small", days[0].day), h("small", days.at(-1).day)),
  );
}

function roundedUp(usd) {
  const unit = 10 ** Math.floor(Math.log10(usd || 1));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= usd);
}
