// Where a graph's chats go: in columns, each to the right of all that it needs.

const CARD = { width: 148, height: 52, across: 36, down: 12, lane: 6 };
const SQUARE = { width: 14, height: 14, across: 44, down: 4, rows: 12 };
const SMALL_SQUARE = { width: 9, height: 9, across: 36, down: 2, rows: 20 };
const MOST_SQUARES_A_COLUMN = 360;
const MOST_CARDS = 60;
const MOST_CARDS_A_COLUMN = 12;

/** Gives each chat a box, and `between(from, to)` for the line from one to another. */
export function layOut(chats) {
  const depths = depthsOf(chats);
  const columns = [];
  chats.forEach((chat, index) => (columns[depths[index]] ??= []).push(index));
  const isDense = chats.length > MOST_CARDS || columns.some((column) => column.length > MOST_CARDS_A_COLUMN);
  const { boxes, lanes } = isDense ? asSquares(columns) : asCards(chats, columns, depths);
  const reach = (edge) => [...boxes, ...lanes.values()].reduce((most, box) => Math.max(most, edge(box)), 0);

  function between(from, to) {
    const stops = [];
    for (let depth = depths[from] + 1; depth < depths[to] && !isDense; depth++)
      stops.push(lanes.get(`${from} ${depth}`));
    return curveThrough([boxes[from], ...stops, boxes[to]]);
  }

  return {
    boxes,
    between,
    isDense,
    width: reach((box) => box.x + box.width),
    height: reach((box) => box.y + box.height),
  };
}

/** Without recursion, since a chain may be thousands of chats long. */
function depthsOf(chats) {
  const depths = chats.map(() => 0);
  const missing = chats.map((chat) => chat.needs.length);
  const followers = chats.map(() => []);
  for (const chat of chats) for (const need of chat.needs) followers[need].push(chat.index);
  const ready = chats.filter((chat) => !chat.needs.length).map((chat) => chat.index);
  for (const index of ready) {
    for (const follower of followers[index]) {
      depths[follower] = Math.max(depths[follower], depths[index] + 1);
      if (--missing[follower] === 0) ready.push(follower);
    }
  }
  return depths;
}

/** A line that skips a column gets a lane through it, so that it never seems to touch a card on its way. */
function asCards(chats, columns, depths) {
  const boxes = [];
  const lanes = new Map();
  const leftOf = (index, depth) => (depths[index] === depth - 1 ? boxes[index] : lanes.get(`${index} ${depth - 1}`));
  const middle = (sources) => sources.reduce((sum, box) => sum + box.y + box.height / 2, 0) / (sources.length || 1);
  const stacks = columns.map((column, depth) => {
    const box = (height, needs) => {
      const pull = middle(needs.map((need) => leftOf(need, depth)));
      return { x: depth * (CARD.width + CARD.across), width: CARD.width, height, pull };
    };
    const stack = column.map((index) => (boxes[index] = box(CARD.height, chats[index].needs)));
    const later = chats.filter((chat) => depths[chat.index] > depth);
    for (const need of new Set(later.flatMap((chat) => chat.needs))) {
      if (depths[need] < depth)
        stack.push(lanes.set(`${need} ${depth}`, box(CARD.lane, [need])).get(`${need} ${depth}`));
    }
    stack.sort((one, other) => one.pull - other.pull);
    let y = -stack.reduce((sum, { height }) => sum + height + CARD.down, -CARD.down) / 2;
    for (const item of stack) {
      item.y = y;
      y += item.height + CARD.down;
    }
    return stack;
  });
  const top = Math.min(...stacks.map(([first]) => first.y));
  for (const item of stacks.flat()) item.y -= top;
  return { boxes, lanes };
}

/** A tall column becomes a block. */
function asSquares(columns) {
  const fullest = Math.max(...columns.map((column) => column.length));
  const square = fullest > MOST_SQUARES_A_COLUMN ? SMALL_SQUARE : SQUARE;
  const { width, height, down } = square;
  const boxes = [];
  const tallest = Math.min(square.rows, fullest);
  const across = columns.length > 12 ? width : square.across;
  let left = 0;
  for (const column of columns) {
    const rows = Math.min(column.length, tallest);
    column.forEach((index, place) => {
      const x = left + Math.floor(place / rows) * (width + down);
      boxes[index] = { x, y: ((place % rows) + (tallest - rows) / 2) * (height + down), width, height };
    });
    left = boxes[column.at(-1)].x + width + across;
  }
  return { boxes, lanes: new Map() };
}

function curveThrough([first, ...rest]) {
  let [x, y] = [first.x + first.width, first.y + first.height / 2];
  let path = `M${x} ${y}`;
  for (const box of rest) {
    const [bend, level] = [(x + box.x) / 2, box.y + box.height / 2];
    path += `C${bend} ${y} ${bend} ${level} ${box.x} ${level}`;
    [x, y] = [box.x + box.width, level];
    if (box !== rest.at(-1)) path += `H${x}`;
  }
  return path;
}
