// A run as the page knows it: times from the server's marks, which are events without their texts, and money from
// the ledger.

const LIVE = ["running", "waiting", "queued", "cancelling"];
const AT_WORK = ["running", "cancelling"];
export const FLOW_KEY = '"(flow)"';

export class RunModel {
  after = 0;
  summary = null;
  plan = null;
  chats = [];
  /** What paid or spoke but is not in the graph: a flow's own code, and chats that a rerun dropped. */
  others = [];
  byKey = new Map();
  /** Stretches in which no process worked on the run. The last may have no end yet. */
  pauses = [];
  critical = [];
  failedRows = 0;
  #first = null;
  #latest = null;

  get isLive() {
    return LIVE.includes(this.summary.status);
  }

  /** False when a call was charged with no event, so that the server did not send its chat's totals. */
  get agreesWithLedger() {
    return this.summary?.calls === [...this.byKey.values()].reduce((sum, chat) => sum + chat.calls, 0);
  }

  get start() {
    return this.#first ?? this.summary.created_at;
  }

  get end() {
    const lastSign = this.summary.status === "crashed" ? this.summary.updated_at : this.#latest;
    return Math.max(this.start, this.#latest, this.isLive ? this.now : lastSign);
  }

  absorb(page) {
    Object.assign(this, { summary: page.summary, now: page.now, after: page.after, readOnly: page.read_only });
    Object.assign(this, { inDoubt: page.in_doubt, budget: page.budget, spent: page.spent, isCatchingUp: page.more });
    this.failedRows = page.failed_rows ?? this.failedRows;
    this.openQuestions = new Map(page.open_questions);
    if (page.plan && JSON.stringify(page.plan) !== JSON.stringify(this.plan)) this.#adopt(page.plan);
    for (const [key, caption] of page.captions) this.#chatOf(key).caption = caption;
    for (const mark of page.marks) this.#fold(mark);
    for (const [key, paid] of page.paid) Object.assign(this.#chatOf(key), paid);
    const asking = new Set(this.openQuestions.values());
    this.others = [...this.byKey.values()].filter((chat) => chat.index === null);
    for (const chat of this.byKey.values()) chat.status = this.#statusOf(chat, asking);
    for (const chat of this.byKey.values()) {
      chat.seconds = this.spansOf(chat).reduce((sum, span) => sum + span.end - span.start, 0);
    }
    explainSkips(this.chats);
    for (const chat of this.byKey.values()) chat.about = about(chat);
    this.critical = criticalPath(this.chats, (chat) => this.endOf(chat));
  }

  endOf(chat) {
    return chat.end ?? this.end;
  }

  /** Its attempts. One that was parked or cut off counts up to its last event, as in `agentflow show`. */
  spansOf(chat) {
    if (chat.since === null) return chat.spans;
    return [...chat.spans, { start: chat.since, end: chat.status === "running" ? this.end : chat.lastSign }];
  }

  #chatOf(key) {
    if (!this.byKey.has(key)) this.byKey.set(key, newChat(key));
    return this.byKey.get(key);
  }

  #adopt(plan) {
    this.plan = plan;
    for (const chat of this.byKey.values()) Object.assign(chat, { index: null, items: [], entry: null });
    this.chats = plan.chats.map((planned, index) => Object.assign(this.#chatOf(planned.key), planned, { index }));
    for (const chat of this.chats.filter(({ item_of }) => item_of !== null)) {
      chat.entry = this.chats[chat.item_of];
      chat.entry.items.push(chat);
    }
    // An entry ends after its items, so the graph leads through them.
    for (const chat of this.chats.filter(({ items }) => items.length)) chat.needs = chat.items.map(({ index }) => index);
    if (plan.is_flow) this.#chatOf(FLOW_KEY);
  }

  #fold(mark) {
    this.#first ??= mark.time;
    this.#followPauses(mark);
    if (mark.chat !== null) foldIntoChat(this.#chatOf(mark.chat), mark);
    this.#latest = Math.max(this.#latest, mark.time);
  }

  #followPauses({ type, time }) {
    const last = this.pauses.at(-1);
    if (type === "run_waiting") this.pauses.push({ start: time, end: null });
    else if (type === "run_resumed" || type === "run_ended") {
      if (last?.end === null) last.end = time;
      else if (type === "run_resumed") this.pauses.push({ start: this.#latest ?? time, end: time });
    }
  }

  #statusOf(chat, asking) {
    const { status } = this.summary;
    // A resumed chat opens its question again with no event, so only the store knows.
    if (asking.has(chat.key)) return "waiting";
    if (chat.key === FLOW_KEY) return status;
    if (chat.outcome) return chat.outcome;
    if (chat.start === null) return "pending";
    if (!this.isLive) return status === "cancelled" ? "cancelled" : "interrupted";
    if (!AT_WORK.includes(status)) return status;
    const isAsking = (step) => step.kind === "wait" && (step.expires ?? Infinity) > this.now;
    return [...chat.open.values()].some(isAsking) ? "waiting" : "running";
  }
}

function newChat(key) {
  const name = key.startsWith('"') ? JSON.parse(key) : key;
  const times = { start: null, end: null, since: null, lastSign: null, spans: [], steps: [], open: new Map() };
  const paid = { usd: 0, tokens: 0, calls: 0, unpriced: 0, retries: 0 };
  return { key, name, caption: "", index: null, outcome: null, reason: null, entry: null, items: [], causes: [], ...times, ...paid };
}

function foldIntoChat(chat, mark) {
  const { type, time } = mark;
  const open = (id, kind) => {
    close(id, time);
    chat.open.set(id, { kind, start: time, end: null, expires: mark.expires_at });
    chat.steps.push(chat.open.get(id));
  };
  const close = (id, end) => {
    if (chat.open.has(id)) chat.open.get(id).end = end;
    chat.open.delete(id);
  };
  const endAttempt = (end) => {
    if (chat.since !== null) chat.spans.push({ start: chat.since, end });
    for (const [id, step] of chat.open) if (step.kind === "tool") close(id, end);
    chat.since = null;
  };
  if (type === "chat_started") {
    endAttempt(chat.lastSign);
    Object.assign(chat, { start: chat.start ?? time, since: time, end: null, outcome: null, reason: null });
  } else if (type === "chat_ended") {
    endAttempt(mark.stop_reason === "interrupted" ? chat.lastSign : time);
    for (const id of chat.open.keys()) close(id, time);
    const outcome = mark.stop_reason === "prerequisite_failed" ? "blocked" : mark.status;
    Object.assign(chat, { end: time, outcome, reason: mark.stop_reason });
  } else if (type === "cost") chat.steps.push({ kind: "model", start: time - mark.seconds, end: time });
  else if (type === "retry") {
    chat.steps.push({ kind: "retry", start: time, end: time });
    chat.retries++;
  } else if (type === "tool_started") open(mark.call_id, "tool");
  else if (type === "tool_ended") close(mark.call_id, time);
  else if (type === "question") open(mark.question_id, "wait");
  else if (type === "answer") close(mark.question_id, time);
  else if (type === "messages_replaced") chat.caption = "";
  // An answer is stored by whoever gives it, so it is no sign that the chat was at work.
  if (type !== "answer") chat.lastSign = time;
}

/** Gives each chat that a failure skipped the failed chats that it waited for, also through other skipped ones. */
function explainSkips(chats) {
  const dependants = new Map();
  for (const chat of chats) {
    chat.causes = [];
    if (chat.status !== "blocked") continue;
    for (const need of chat.needs) {
      if (!dependants.has(need)) dependants.set(need, []);
      dependants.get(need).push(chat);
    }
  }
  for (const failed of chats.filter((chat) => chat.status === "failed")) {
    const reached = new Set([failed]);
    for (const chat of reached) for (const next of dependants.get(chat.index) ?? []) reached.add(next);
    for (const chat of reached) if (chat !== failed) chat.causes.push(failed);
  }
}

function about({ key, index, status, reason, causes, entry, caption }) {
  const others = causes.length > 1 ? ` and ${causes.length - 1} more` : "";
  if (causes.length) return `${causes[0].name}${others} failed`;
  if (status === "skipped") return reason === "when" ? "Its condition said no" : "Its prerequisites were skipped";
  if (key === FLOW_KEY) return "The flow's own code";
  if (index === null) return "Not in the graph";
  return caption || (entry ? `An item of ${entry.name}` : "");
}

/** From the chat that ended last, back through the prerequisite that each one waited for longest. */
function criticalPath(chats, endOf) {
  const latest = (among) => among.reduce((best, chat) => (best && endOf(best) >= endOf(chat) ? best : chat), null);
  const hasStarted = (chat) => chat.start !== null;
  const path = [];
  for (let chat = latest(chats.filter(hasStarted)); chat;) {
    path.push(chat);
    chat = latest(chat.needs.map((index) => chats[index]).filter(hasStarted));
  }
  return path.reverse();
}
