// Runs whose names, inputs or messages hold a phrase.

import { request } from "./api.js";
import { h } from "./dom.js";
import { dollars, moment } from "./format.js";
import { changed, form, marked, reportLink, reportQuery, statusPill } from "./report-parts.js";
import { linkTo } from "./route.js";

export const search = {
  title: () => "Search",

  controls({ q, scope }) {
    const label = "A run's id, flow, session, input or message";
    const box = h("input", { type: "search", name: "q", value: q, maxlength: 200, placeholder: label });
    box.ariaLabel = "Search for";
    if (!q) queueMicrotask(() => box.focus());
    const link = (fields) => reportLink({ report: "search", q: fields.q.trim(), scope });
    return form(link, box, h("button.button.primary", "Search"));
  },

  /**
   * A run with exactly this id comes first, and at once, and then those among the newest. For the rest, the server
   * searches for a short time in each request, so that a search ends when its reader leaves.
   */
  async load({ q, scope, before }, drawEarly) {
    if (!q) return null;
    const { hits: named } = await request("search", { q, scope, among: "ids" });
    const first = before ? [] : named;
    drawEarly({ hits: first, isSearching: true });
    const isNew = ({ run }) => !named.some((one) => one.run.cursor === run.cursor);
    if (!before) {
      const { hits: newest } = await request("search", { q, scope, among: "newest" });
      drawEarly({ hits: [...first, ...newest.filter(isNew)], isSearching: true });
    }
    let hits;
    do ({ hits, before } = await request("search", { q, scope, before }));
    while (!hits.some(isNew) && before !== null && reportQuery().q === q);
    return { hits: [...first, ...hits.filter(isNew)], before };
  },

  draw({ hits, before, isSearching }, query) {
    if (isSearching) return [hits.length > 0 && h("ol.hits", hits.map(hit)), h("p.none", "Searching…")];
    const where = query.before ? "No older run" : "No run";
    return [
      hits.length ? h("ol.hits", hits.map(hit)) : h("p.none", `${where} holds “${query.q}”.`),
      before !== null && h("nav.report-pager", h("a.button", { href: changed({ before }) }, "Search older runs")),
    ];
  },
};

function hit({ run, place, key, excerpt, caption }) {
  const { run_id, scope, session } = run;
  let href = linkTo({ run: run_id, scope, chat: place === "message" ? key : null });
  if (place === "row") href = reportLink({ report: "batch", id: run_id, scope, key });
  if (place === "session") href = reportLink({ report: "session", session, scope });
  const label = { message: `Message in chat ${key}`, row: `Input of row ${key}` }[place] ?? `Run's ${place}`;
  const about = [scope && `Scope ${scope}`, moment(run.created_at)];
  return h(
    "li",
    h(
      "a.card",
      { href },
      h("div.title", h("strong.text", run_id), statusPill(run.status)),
      caption && h("p.muted.clip", caption),
      h("small.text", [label, ...about, dollars(run.usd, run.unpriced_calls)].filter(Boolean).join(" · ")),
      marked(excerpt),
    ),
  );
}
