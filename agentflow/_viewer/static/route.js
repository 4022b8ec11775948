// The address's fragment says what is shown, so that links, Back and a reload all work.

/** The list of runs is beside every page, so its filter and its page stay in every link. */
const OF_THE_SIDEBAR = ["status", "page"];
const OF_A_RUN = ["tab", "sort", "only", "find", "critical", "view"];

const currentQuery = () => new URLSearchParams(location.hash.slice(1));
const fragment = (values) => `#${new URLSearchParams(Object.entries(values).filter(([, value]) => value != null))}`;

export function currentRoute() {
  const query = currentQuery();
  const values = ["run", "scope", "chat", "row", "call", ...OF_THE_SIDEBAR, ...OF_A_RUN].map((key) => [key, query.get(key)]);
  return { ...Object.fromEntries(values), inbox: query.has("inbox") };
}

/** A link to the page that these values name. */
export function linkToPage(values, kept = []) {
  const query = currentQuery();
  return fragment({ ...Object.fromEntries([...kept, ...OF_THE_SIDEBAR].map((key) => [key, query.get(key)])), ...values });
}

/** Within one run, the open tab and its filters stay as they are. */
export function linkTo({ run, scope, chat }) {
  const isSameRun = runKey({ run, scope }) === runKey(currentRoute());
  return linkToPage({ run, scope, chat }, isSameRun ? OF_A_RUN : []);
}

/** The present address with these values in it. Null takes one out. */
export const linkWith = (values) => fragment({ ...Object.fromEntries(currentQuery()), ...values });

/** For a filter or a tab, which Back does not step through. */
export function change(values) {
  history.replaceState(null, "", linkWith(values));
  dispatchEvent(new Event("hashchange"));
}

export const runKey = ({ run, scope }) => JSON.stringify([run, scope]);
