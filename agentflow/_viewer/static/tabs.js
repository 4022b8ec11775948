// The card below the graph, and its two plain panels.

import { request } from "./api.js";
import { fill, h, setAttribute } from "./dom.js";
import { count, counted, decimalsFor, dollars, exactDollars } from "./format.js";
import { fieldList } from "./parts.js";
import { change, currentRoute } from "./route.js";

export class Tabs {
  #panels;
  #buttons;
  #shown = 0;
  #names;

  constructor(panels) {
    this.#panels = Object.values(panels);
    this.#names = Object.keys(panels);
    this.#buttons = Object.keys(panels).map((name, index) =>
      h("button", { type: "button", role: "tab", onclick: () => this.#open(index) }, name),
    );
    const list = h("div.tabs", { role: "tablist", onkeydown: (event) => this.#step(event) }, this.#buttons);
    const bodies = Object.entries(panels).map(([name, { element }]) =>
      h("div.panel", { role: "tabpanel", "aria-label": name }, element),
    );
    this.element = h(
      "section.card.details",
      h(
        "header",
        list,
        this.#panels.map(({ tools }) => tools),
      ),
      bodies,
    );
  }

  draw(...latest) {
    this.#shown = Math.max(this.#names.indexOf(currentRoute().tab), 0);
    this.#panels.forEach((panel, index) => {
      const isShown = index === this.#shown;
      setAttribute(this.#buttons[index], "aria-selected", String(isShown));
      setAttribute(this.#buttons[index], "tabindex", isShown ? 0 : -1);
      for (const part of [panel.element.parentNode, panel.tools]) if (part) part.hidden = !isShown;
    });
    this.#panels[this.#shown].draw(...latest);
  }

  #open(index) {
    this.#buttons[index].focus();
    change({ tab: index ? this.#names[index] : null });
    // Under a tall graph, only the first lines of a table would show. Any other scroll would stop a smooth one halfway.
    this.element.scrollIntoView({ block: "nearest" });
  }

  #step({ key }) {
    const move = { ArrowRight: 1, ArrowLeft: this.#panels.length - 1 }[key];
    if (move) this.#open((this.#shown + move) % this.#panels.length);
  }
}

export class Costs {
  element = h("div.scrolls", { tabindex: 0 });
  #address;
  #state = null;

  constructor(address) {
    this.#address = address;
  }

  async draw(model) {
    const state = `${model.after} ${model.summary.calls}`;
    if (this.#state === state) return;
    this.#state = state;
    try {
      const lines = await request("costs", this.#address);
      fill(this.element, lines.length ? costTable(lines) : h("p.none", "No model has been called."));
    } catch (error) {
      this.#state = null;
      fill(this.element, h("p.none", error.message));
    }
  }
}

function costTable(lines) {
  const row = (tag, cells) =>
    h(
      "tr",
      cells.map((cell) => h(tag, cell)),
    );
  const figures = (line) => [line.calls, line.prompt_tokens, line.completion_tokens].map(count);
  const decimals = decimalsFor(lines.map((line) => line.usd));
  const paid = (line) => exactDollars(line.usd, line.unpriced_calls, decimals);
  const rows = lines
    .sort((one, other) => other.usd - one.usd)
    .map((line) => row("td", [line.agent, [line.model, unpaid(line)], ...figures(line), paid(line)]));
  return h(
    "table.figured",
    h("thead", row("th", ["Agent", "Model", "Calls", "Tokens in", "Tokens out", "Cost"])),
    h("tbody", rows),
  );
}

function unpaid(line) {
  const most = line.possibly_billed_usd ? ` ${dollars(line.possibly_billed_usd)}` : "";
  const notes = [
    line.cached_calls && `${count(line.cached_calls)} from the cache`,
    line.replayed_calls && `${count(line.replayed_calls)} replayed`,
    line.failed_calls && `${counted(line.failed_calls, "attempt")} failed`,
    line.possibly_billed_calls && `${count(line.possibly_billed_calls)} cut off, possibly billed${most}`,
  ];
  return h("small", notes.filter(Boolean).join(" · "));
}

export class Inputs {
  element = h("div.scrolls.inputs", { tabindex: 0 });
  #plan = null;

  draw({ plan }) {
    if (this.#plan === plan) return;
    this.#plan = plan;
    const inputs = fieldList(plan.inputs) || h("p.muted", "This run has no inputs.");
    fill(this.element, inputs, plan.options.length > 0 && [h("h3", "Options"), fieldList(plan.options)]);
  }
}
