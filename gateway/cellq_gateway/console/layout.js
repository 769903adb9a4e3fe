// Laying an outline out as rows and lanes, oldest first. Only the events that shape the tree, and those with
// a checkpoint or a compaction, get a row; each straight run between them collapses into one.
// The active branch keeps lane 0, and any other takes the first lane that is free for its whole length.

function nodesOf({ heads, jumps, checkpoints, compactions }) {
  const nodes = new Map();
  const node = (sequence) => {
    if (!nodes.has(sequence)) nodes.set(sequence, { sequence, checkpoints: [], children: [] });
    return nodes.get(sequence);
  };
  node(0);
  for (const sequence of heads) node(sequence).isHead = true;
  for (const sequence of compactions) node(sequence).isCompaction = true;
  for (const checkpoint of checkpoints) node(checkpoint.sequence).checkpoints.push(checkpoint);
  for (const { sequence, parent, previous, isRestore } of jumps) {
    Object.assign(node(sequence), { parent: node(parent), isJump: true, isRestore });
    node(previous);
  }
  const sorted = [...nodes.values()].sort((a, b) => a.sequence - b.sequence);
  for (const [at, each] of sorted.entries()) {
    each.parent ??= sorted[at - 1];
    each.parent?.children.push(each);
  }
  return sorted;
}

/** Rows of `{node, checkpoint?}` or `{skipped, before: node}`. Each node gets its last `row`, a `lane`, a `parent` and `isActive`. */
export function layOut(outline) {
  const nodes = nodesOf(outline);
  const rows = [];
  for (const node of nodes) {
    const skipped = node.parent && !node.isJump ? node.sequence - node.parent.sequence - 1 : 0;
    if (skipped) rows.push({ skipped, before: node });
    // An event that matters only for its checkpoint needs no row besides.
    const isPlain = node.parent && !node.isHead && !node.isJump && !node.isCompaction;
    if (!isPlain || !node.checkpoints.length) rows.push({ node });
    for (const checkpoint of node.checkpoints) rows.push({ node, checkpoint });
    node.row = rows.length - 1;
  }
  // Newest first, each head claims its ancestors up to one that is taken. The newest is the active head.
  const lanes = [];
  for (const head of nodes.toReversed()) {
    if (head.lane !== undefined) continue;
    // `lanes` has the topmost row that each lane reaches, and every line so far ends below this head.
    const free = lanes.findIndex((reach) => reach >= head.row);
    const lane = free < 0 ? lanes.length : free;
    let node = head;
    for (; node && node.lane === undefined; node = node.parent)
      Object.assign(node, { lane, isActive: lane === 0 });
    lanes[lane] = node?.row ?? -1;
  }
  return { rows, laneCount: lanes.length };
}
