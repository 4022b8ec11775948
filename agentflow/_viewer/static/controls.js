// What an operator can do to a run: cancel it, resume it with a larger budget, and settle its calls in doubt.

import { request } from "./api.js";
import { h, keyedList, setText } from "./dom.js";
import { count, exactDollars, revealed } from "./format.js";
import { fieldList, icon, toast } from "./parts.js";

const CANCELLABLE = ["running", "waiting", "queued", "crashed"];
const RESUMABLE = ["failed", "cancelled", "over_budget"];
const CAPS = { usd: "Dollars", tokens: "Tokens", calls: "Model calls", scope_usd_per_day: "Dollars a day for its scope" };

export class Controls {
  #address;
  #model;
  #cancel = h("button.button", { type: "button", onclick: () => this.#askToCancel() }, "Cancel run…");
  #resume = h("button.button", { type: "button", onclick: () => this.#askToResume() }, "Resume…");
  buttons = h("div.controls", this.#resume, this.#cancel);
  doubts = h("div.doubts");
  #showDoubts = keyedList(
    this.doubts,
    (call) => call.call_id,
    (call) => this.#createDoubt(call),
  );

  constructor(address) {
    this.#address = address;
  }

  draw(model) {
    this.#model = model;
    const { status, flow } = model.summary;
    this.buttons.hidden = model.readOnly;
    this.#cancel.hidden = !CANCELLABLE.includes(status);
    this.#resume.hidden = !RESUMABLE.includes(status) || !flow;
    this.#resume.disabled = model.inDoubt.length > 0;
    this.doubts.hidden = model.inDoubt.length === 0;
    this.#showDoubts(model.inDoubt);
  }

  #askToCancel() {
    const { run } = this.#address;
    const about = h("p.muted", "Its chats stop. What they have done is kept, so it can be resumed.");
    confirm(`Cancel ${run}?`, about, "Cancel the run", async () => {
      const { cancelled } = await request("cancel", this.#address, {});
      return cancelled ? `Cancelled ${run}.` : `${run} had already ended.`;
    });
  }

  #askToResume() {
    const { summary, budget } = this.#model;
    const { usd, tokens, calls } = this.#model.spent;
    const spent = { usd: exactDollars(usd), tokens: count(tokens), calls: count(calls) };
    const inputs = Object.keys(CAPS).map((name) => {
      const step = name.includes("usd") ? "any" : 1;
      return h("input", { type: "number", name, min: 0, step, placeholder: budget[name] ?? "No cap" });
    });
    const labels = inputs.map((input) => {
      const used = spent[input.name] && h("small", ` · ${spent[input.name]} used`);
      return h("label", h("span", CAPS[input.name], used), input);
    });
    const about = h("p.muted", "It pays only for what is left. A cap is for the whole run, and an empty one stays as it is.");
    const unpaid = calls > summary.calls && h("p.muted", "A cap also counts the attempts that failed or were cut off.");
    confirm(`Resume ${summary.run_id}?`, [about, unpaid, labels], "Resume the run", async () => {
      const caps = inputs.filter((input) => input.value).map((input) => [input.name, input.valueAsNumber]);
      await request("resume", this.#address, { budget: Object.fromEntries(caps) });
      return `Queued ${summary.run_id} for its Runtime.`;
    });
  }

  #createDoubt(call) {
    const tool = revealed(call.tool);
    const exact = () => fieldList(call.arguments, { exact: true });
    const settle = async (decision) => {
      await request("settle", this.#address, { call_id: call.call_id, ...decision });
      return `Settled ${tool}. It takes effect when the run resumes.`;
    };
    const askToRetry = () => {
      const about = h("p.muted", "If its work was done after all, it will be done twice.");
      confirm(`Let ${tool} run again?`, [exact(), about], "Let it run again", () => settle({ retry: true }));
    };
    const askForResult = () => {
      const text = h("textarea", { rows: 3, required: true });
      const label = h("label", "Its result, as the chat will read it", text);
      confirm(`What did ${tool} return?`, [exact(), label], "Store the result", () => settle({ result: text.value }));
    };
    const buttons = [
      h("button.button", { type: "button", onclick: askToRetry }, "It did not run…"),
      h("button.button", { type: "button", onclick: askForResult }, "It ran…"),
    ];
    return h(
      "section.question",
      h("h3", icon("alert"), h("span", h("code", tool), " was cut off in chat ", h("bdi", call.chat_name))),
      h("p", "Nobody knows whether its work was done. The run can go on once you have said so."),
      exact(),
      !this.#model.readOnly && h("div.actions", buttons),
    );
  }
}

/** A dialog that stays until `act` has worked. That returns the words to confirm it with. */
function confirm(title, content, action, act) {
  const problem = h("p.problem", { role: "alert" });
  const close = h("button.button", { type: "button", onclick: () => dialog.close() }, "Close");
  const buttons = h("fieldset.actions", close, h("button.button.primary", action));

  async function onsubmit(event) {
    event.preventDefault();
    buttons.disabled = true;
    setText(problem, "");
    try {
      toast(await act());
      dialog.close();
    } catch (error) {
      setText(problem, error.message);
    }
    buttons.disabled = false;
    dispatchEvent(new Event("answered"));
  }

  const form = h("form", { onsubmit }, h("h2", title), content, problem, buttons);
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  document.body.appendChild(dialog).showModal();
}
