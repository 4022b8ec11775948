import { fill, h } from "./dom.js";
import { Inbox } from "./inbox.js";
import { emptyState, icon } from "./parts.js";
import { reportQuery } from "./report-parts.js";
import { Reports } from "./reports.js";
import { currentRoute, linkTo, runKey } from "./route.js";
import { RunList } from "./run-list.js";
import { RunView } from "./run-view.js";

const byId = (id) => document.getElementById(id);
const main = byId("main");
const inbox = new Inbox(byId("inbox-link"), byId("inbox-count"));
const runs = new RunList(openNewest);
const reports = new Reports();
let runView = null;

function openNewest(newest) {
  const route = currentRoute();
  // The address changes a moment before its page is shown, so only the address can tell.
  if (route.inbox || route.run || reportQuery().report) return;
  if (newest) location.replace(linkTo({ run: newest.run_id, scope: newest.scope }));
  else if (!main.firstChild) {
    const hint = ["Runs appear here as soon as a program passes this store as ", h("code", "store="), "."];
    fill(main, emptyState("graph", "No runs yet", hint));
  }
}

function showRoute() {
  const route = currentRoute();
  if (runView?.key !== runKey(route)) {
    runView?.close();
    runView = route.run ? new RunView(route) : null;
    fill(main, runView?.element);
  }
  reports.show();
  const page = route.inbox ? inbox.element : reports.title && reports.element;
  if (!runView && main.firstChild !== page) fill(main, page);
  runView?.select(route);
  inbox.setOpen(route.inbox && !runView);
  runs.setCurrent(route);
  document.title = [route.run ?? (route.inbox ? "Inbox" : reports.title), "agentflow"].filter(Boolean).join(" · ");
}

function switchTheme() {
  const root = document.documentElement;
  const shown = root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  root.dataset.theme = localStorage.theme = shown === "dark" ? "light" : "dark";
}

/** On a phone, the list of runs is folded away until it is asked for. */
function showRuns(isShown) {
  byId("show-runs").ariaExpanded = String(isShown);
}

if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
byId("theme").append(icon("theme"));
byId("theme").addEventListener("click", switchTheme);
byId("skip").addEventListener("click", () => main.focus());
byId("show-runs").addEventListener("click", ({ target }) => showRuns(target.ariaExpanded === "false"));
byId("sidebar").addEventListener("click", ({ target }) => target.closest("a") && showRuns(false));
byId("sidebar").append(reports.links, runs.element);
addEventListener("hashchange", showRoute);
addEventListener("answered", () => [inbox, runs, runView].forEach((view) => view?.polling.now()));
showRoute();
