// The address's fragment says what is shown, so that any run or chat can be linked to.

export function currentRoute() {
  const query = new URLSearchParams(location.hash.slice(1));
  return { inbox: query.has("inbox"), run: query.get("run"), scope: query.get("scope"), chat: query.get("chat") };
}

export function linkTo({ run, scope, chat }) {
  return `#${new URLSearchParams(Object.entries({ run, scope, chat }).filter(([, value]) => value != null))}`;
}

export const runKey = ({ run, scope }) => JSON.stringify([run, scope]);
