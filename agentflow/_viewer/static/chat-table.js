// A run's chats as a table, to find the dearest, the slowest and those that failed.

import { fill, h, keyedList, setAttribute, setText } from "./dom.js";
import { count, decimalsFor, duration, exactDollars, statusInWords } from "./format.js";
import { pill, setPill } from "./parts.js";
import { change, currentRoute, linkTo } from "./route.js";

const ROWS_AT_ONCE = 100;
const byName = new Intl.Collator("en", { numeric: true });
/** Each orders two chats as the first click on its heading does. */
const COLUMNS = {
  Chat: (one, other) => byName.compare(one.name, other.name),
  Status: (one, other) => byName.compare(one.status, other.status),
  Time: (one, other) => other.seconds - one.seconds,
  Calls: (one, other) => other.calls - one.calls,
  Tokens: (one, other) => other.tokens - one.tokens,
  Cost: (one, other) => other.usd - one.usd,
};
const ASCENDING_FIRST = ["Chat", "Status"];

export class ChatTable {
  #address;
  #latest;
  #most = ROWS_AT_ONCE;
  #statuses = "";
  #filter = h("select", {
    "aria-label": "Filter chats by status",
    onchange: ({ target }) => change({ only: target.value || null }),
  });
  #headings = Object.keys(COLUMNS).map((name) => {
    const onclick = () => change({ sort: currentRoute().sort === name ? `-${name}` : name });
    return h("th", { scope: "col" }, h("button.sort", { type: "button", onclick }, name));
  });
  #body = h("tbody");
  #none = h("p.none", "No chat matches.");
  #more = h("button.button.more", { type: "button", onclick: () => this.#showMore() });
  #show = keyedList(
    this.#body,
    ([chat]) => chat,
    createRow,
    (row, item) => this.#update(row, ...item),
  );
  tools = h("div.tools", this.#filter);
  element = h(
    "div.scrolls",
    h("table.figured.chats", h("thead", h("tr", this.#headings)), this.#body),
    this.#none,
    this.#more,
  );

  constructor(address) {
    this.#address = address;
  }

  draw(model, chosen) {
    this.#latest = [model, chosen];
    const { sort, only } = currentRoute();
    const all = [...model.chats, ...model.others];
    const listed = all.filter((chat) => !only || chat.status === only);
    const [column, isReversed] = [sort?.replace(/^-/, ""), sort?.startsWith("-")];
    if (Object.hasOwn(COLUMNS, column)) listed.sort((one, other) => COLUMNS[column](one, other) * (isReversed ? -1 : 1));
    for (const heading of this.#headings) {
      const order = ASCENDING_FIRST.includes(column) === isReversed ? "descending" : "ascending";
      setAttribute(heading, "aria-sort", heading.textContent === column && order);
    }
    this.#drawFilter(all, only);
    const shown = listed.slice(0, this.#most);
    const decimals = decimalsFor(shown.map((chat) => chat.usd));
    this.#show(shown.map((chat) => [chat, chat === chosen, decimals]));
    this.#none.hidden = listed.length > 0;
    this.#more.hidden = listed.length === shown.length;
    setText(this.#more, `Show more of the other ${count(listed.length - shown.length)}`);
  }

  #drawFilter(chats, only) {
    const statuses = [...new Set([...chats.map((chat) => chat.status), only].filter(Boolean))].sort();
    if (String(statuses) !== this.#statuses || !this.#filter.firstChild) {
      this.#statuses = String(statuses);
      const options = statuses.map((status) => h("option", { value: status }, statusInWords(status)));
      fill(this.#filter, h("option", { value: "" }, "All statuses"), options);
    }
    if (this.#filter.value !== (only ?? "")) this.#filter.value = only ?? "";
  }

  #showMore() {
    this.#most += ROWS_AT_ONCE;
    this.draw(...this.#latest);
  }

  #update(row, chat, isChosen, decimals) {
    const [name, status, ...figures] = row.children;
    setAttribute(row, "aria-current", isChosen);
    setAttribute(name.firstChild, "href", linkTo({ ...this.#address, chat: chat.key }));
    setText(name.lastChild, chat.about);
    setPill(status.firstChild, chat.status);
    const time = chat.start === null ? "" : duration(chat.seconds);
    const texts = [time, count(chat.calls), count(chat.tokens), exactDollars(chat.usd, chat.unpriced, decimals)];
    figures.forEach((cell, index) => setText(cell, texts[index]));
  }
}

function createRow([chat]) {
  const figures = Array.from({ length: 4 }, () => h("td"));
  return h("tr", h("td", h("a.name", chat.name), h("small.clip")), h("td", pill()), figures);
}
