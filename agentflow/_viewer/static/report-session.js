// A session as one conversation, over all its runs.

import { request } from "./api.js";
import { h } from "./dom.js";
import { count, exactDollars, moment } from "./format.js";
import { messageBody } from "./messages.js";
import { avatar } from "./parts.js";
import { figures, pager, statusPill } from "./report-parts.js";
import { linkTo } from "./route.js";

export const session = {
  title: (query) => `Session ${query.session ?? ""}`,
  load: ({ session, scope, start }) => request("session", { session, scope, start }),
  refreshAfter: () => 3000,

  draw({ beginning, turns, totals, paging }) {
    const cost = exactDollars(totals.usd, totals.unpriced_calls);
    return [
      figures({ Runs: count(paging.total), Cost: cost, Tokens: count(totals.tokens) }),
      h("div.conversation.card", beginning.map((message) => said(message)), turns.map(turn)),
      pager(paging, "Later", "Earlier"),
    ];
  },
};

function turn({ run, messages }) {
  const where = { run: run.run_id, scope: run.scope };
  const href = linkTo({ ...where, chat: messages[0]?.chat });
  return h(
    "section.session-turn",
    h(
      "header",
      h("a.link.text", { href }, run.run_id),
      run.status !== "done" && statusPill(run.status),
      h("small", `${moment(run.created_at)} · ${exactDollars(run.usd, run.unpriced_calls)}`),
    ),
    messages.length ? messages.map((message, place) => said(message, { ...where, said: place })) : h("p.muted", "This run has added nothing to the session."),
    run.error && h("p.banner", run.error),
  );
}

function said(message, source) {
  let name = message.name || (message.calls.length ? "Tool call" : message.role);
  if (message.results.length) name = "Tool result";
  return h("article.utterance", avatar(name), h("div", h("strong.text", name), messageBody(message, { source })));
}
