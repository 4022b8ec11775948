// A question, and the form that answers it.

import { request } from "./api.js";
import { h } from "./dom.js";
import { moment, revealed } from "./format.js";
import { clipped, fieldList, icon, toast } from "./parts.js";

export function questionBody(question) {
  const agent = h("bdi", question.agent || "The chat");
  if (question.kind !== "approval") {
    return [h("h3", icon("person"), h("span", agent, " asks")), clipped(question.prompt, (text) => h("p.text", text))];
  }
  return [
    h("h3", icon("tool"), h("span", agent, " wants to call ", h("code", revealed(question.tool ?? "")))),
    fieldList(question.arguments, { exact: true }) || h("p.muted", "With no arguments."),
  ];
}

export function answerForm(address, question, readOnly) {
  if (readOnly) return h("p.muted", "This viewer is read-only.");
  const isApproval = question.kind === "approval";
  const problem = h("p.problem", { role: "alert", hidden: true });
  const label = isApproval ? "Reason, if you reject it" : "Your answer";
  const text = h("textarea", { rows: isApproval ? 1 : 2, "aria-label": label, placeholder: label });
  // A double click's second half must not land on the question that moves up into this one's place.
  const button = (selector, name, answer) =>
    h(selector, { type: "button", onclick: (event) => event.detail < 2 && send(answer()) }, name);
  // The reason follows a "no", so that no wording of it can approve the call.
  const rejection = () => (text.value.trim() ? `no: ${text.value.trim()}` : "no");
  const buttons = isApproval
    ? [button("button.button", "Reject", rejection), button("button.button.primary", "Approve", () => "yes")]
    : [button("button.button.primary", "Send", () => text.value)];
  const expiry = question.expires_at && h("p.muted", `Expires ${moment(question.expires_at)}`);
  const form = h("fieldset.answer", text, h("div.actions", expiry, buttons), problem);

  async function send(answer) {
    form.disabled = true;
    try {
      await request("answers", address, { question_id: question.id, text: answer });
      toast(!isApproval ? "Answer sent." : answer === "yes" ? "Approved." : "Rejected.");
    } catch (error) {
      // The form of a settled question is about to go, and would take the message with it.
      if (error.status === 409) toast(`Not sent. ${error.message}`);
      problem.textContent = error.message;
      problem.hidden = form.disabled = false;
    }
    dispatchEvent(new Event("answered"));
  }

  text.addEventListener("keydown", (event) => {
    if (isApproval || event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send(text.value);
  });
  return form;
}
