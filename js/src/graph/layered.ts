/**
 * Lays out one flat graph that has no cycle. dagre chooses the rows and the order within
 * them. Its horizontal positions zigzag and sprawl, so those are found here, by pulling linked
 * boxes under each other.
 */

import { Graph, layout } from "@dagrejs/dagre";

export interface Size {
  width: number;
  height: number;
}
export interface Point {
  x: number;
  y: number;
}
export type Rect = Point & Size;

export interface Vertex extends Size {
  /** Holds it above or below all the others. */
  pinned?: "top" | "bottom";
  /** A leaf, which follows its consumer and hardly pulls at it. */
  light?: boolean;
}

export interface Link {
  from: string;
  to: string;
  /** Where it attaches, from each end's middle, if that is fixed. */
  offsets: (number | null)[];
}

export interface Arranged extends Size {
  rects: Map<string, Rect>;
  /** For each link. */
  routes: Point[][];
}

/** A box, or the place where a link crosses a row. */
interface Slot extends Rect {
  pulls: { other: Slot; offset: number; weight: number }[];
}

const GAP = 14;
const ROW_GAP = 26;
export const POINT = { width: 0, height: 0 };
const SWEEPS = 160;

export function arrangeDownwards(vertices: Map<string, Vertex>, links: Link[]): Arranged {
  const graph = ranked(vertices, links);
  const rows = new Map<number, Slot[]>();
  const slot = ({ x, y }: Point, { width, height }: Size) => {
    const made: Slot = { x, y: Math.round(y), width, height, pulls: [] };
    rows.set(made.y, [...(rows.get(made.y) ?? []), made]);
    return made;
  };
  const boxes = new Map([...vertices].map(([key, size]) => [key, slot(graph.node(key), size)]));
  const crossings = links.map(({ from, to }, i) => {
    // dagre gives a point in each gap between rows too; those are the odd ones.
    const points: Point[] = graph.edge(from, to, `${i}`).points.slice(1, -1);
    return points.filter((_, n) => n % 2).map((point) => slot(point, POINT));
  });

  // dagre holds a pinned vertex only beyond those that it is linked to. It goes on past the others.
  const [top, bottom] = margins(vertices, boxes, graph.graph().height ?? 0);
  const heights = [...new Set([top, ...rows.keys(), bottom])].sort((a, b) => a - b);
  const ends = new Map<string, Slot[]>();
  for (const [key, own] of boxes) {
    const { pinned } = vertices.get(key) as Vertex;
    const beyond = heights.filter((y) => pinned && (pinned === "top" ? y < own.y : y > own.y));
    const further = beyond.map((y) => slot({ x: own.x, y }, POINT));
    ends.set(key, pinned === "top" ? [...further, own] : [own, ...further]);
    if (further.length) boxes.set(key, further.at(pinned === "top" ? 0 : -1) as Slot);
  }

  const chains = links.map(({ from, to, offsets }, i) => {
    const chain = [ends.get(from), crossings[i], ends.get(to)].flat() as Slot[];
    for (const [n, b] of chain.slice(1).entries()) {
      const [a, first, last] = [chain[n], n === 0, n === chain.length - 2];
      const offset = (last ? (offsets[1] ?? 0) : 0) - (first ? (offsets[0] ?? 0) : 0);
      const weight = first !== last || (first && vertices.get(from)?.light) ? 0.3 : 4;
      a.pulls.push({ other: b, offset, weight });
      b.pulls.push({ other: a, offset: -offset, weight });
    }
    return chain;
  });
  relax([...rows].sort(([a], [b]) => a - b).map(([, row]) => row.sort((a, b) => a.x - b.x)));

  const all = [...rows.values()].flat();
  const left = all.reduce((least, s) => Math.min(least, s.x - s.width / 2), Infinity);
  for (const s of all) [s.x, s.y] = [s.x - left, s.y - top];
  const tallest = new Map(
    [...rows].map(([y, row]) => [y - top, Math.max(...row.map((s) => s.height))]),
  );
  const rect = ({ x, y, width, height }: Slot) => ({
    x: x - width / 2,
    y: y - height / 2,
    width,
    height,
  });
  return {
    rects: new Map([...boxes].map(([key, s]) => [key, rect(s)])),
    routes: chains.map((chain, i) => route(chain, links[i].offsets, tallest)),
    width: all.reduce((most, s) => Math.max(most, s.x + s.width / 2), 0),
    height: bottom - top,
  };
}

/** The top and bottom of the drawing. Pinned vertices get a row there that holds no box. */
function margins(
  vertices: Map<string, Vertex>,
  boxes: Map<string, Slot>,
  height: number,
): number[] {
  const sides = new Set([...vertices.values()].map(({ pinned }) => pinned));
  const solid = [...boxes.values()].filter((box) => box.height);
  const isTopTaken = sides.has("top") && solid.some((box) => box.y - box.height / 2 < 1);
  const isBottomTaken =
    sides.has("bottom") && solid.some((box) => box.y + box.height / 2 > height - 1);
  return [isTopTaken ? -ROW_GAP : 0, Math.round(height) + (isBottomTaken ? ROW_GAP : 0)];
}

function ranked(vertices: Map<string, Vertex>, links: Link[]): Graph {
  const graph = new Graph({ multigraph: true });
  graph.setGraph({ nodesep: GAP, edgesep: GAP, ranksep: ROW_GAP });
  for (const [key, { width, height }] of vertices) graph.setNode(key, { width, height });
  const pinned = (key: string) => vertices.get(key)?.pinned;
  const inner = links.filter(({ from, to }) => !pinned(from) && !pinned(to));
  const [above, below] = [depths(inner, "to", "from"), depths(inner, "from", "to")];
  for (const [i, { from, to }] of links.entries()) {
    const minlen = 1 + (pinned(from) ? above(to) : pinned(to) ? below(from) : 0);
    graph.setEdge(from, to, { minlen }, `${i}`);
  }
  layout(graph);
  return graph;
}

/** The length of the longest path from a vertex, following links from `near` to `far`. */
function depths(links: Link[], near: "from" | "to", far: "from" | "to"): (key: string) => number {
  const known = new Map<string, number>();
  const depth = (key: string): number => {
    if (!known.has(key)) {
      const further = links
        .filter((link) => link[near] === key)
        .map((link) => 1 + depth(link[far]));
      known.set(key, Math.max(0, ...further));
    }
    return known.get(key) ?? 0;
  };
  return depth;
}

/** Springs first find a compact shape; then short links count for more, which straightens them. */
function relax(rows: Slot[][]): void {
  for (const row of rows)
    settle(
      row,
      row.map(() => [0, 1]),
    );
  for (let sweep = 0; sweep < SWEEPS; sweep++) {
    const straightening = sweep > SWEEPS / 2;
    for (const row of sweep % 2 ? rows.toReversed() : rows) {
      const wishes = row.map(({ x, pulls }) => {
        let [sum, total] = [0, straightening ? 1e-4 : 0.03]; // a slight pull to the middle
        for (const { other, offset, weight } of pulls) {
          const share = straightening
            ? weight / Math.max(1, Math.abs(other.x + offset - x))
            : weight;
          [sum, total] = [sum + share * (other.x + offset), total + share];
        }
        return [sum / total, total];
      });
      settle(row, wishes);
    }
  }
}

/** Puts a row as near to its wishes, each a place and a weight, as its order and widths allow. */
function settle(row: Slot[], wishes: number[][]): void {
  // Less the room of the slots before, this is isotonic regression: pool adjacent violators.
  let room = 0;
  const starts = row.map(({ width }) => {
    room += width + GAP;
    return room - GAP - width / 2;
  });
  const pools: { at: number; weight: number; count: number }[] = [];
  for (const [i, [place, weight]] of wishes.entries()) {
    const pool = { at: place - starts[i], weight, count: 1 };
    for (let last = pools.at(-1); last && last.at > pool.at; last = pools.at(-1)) {
      pool.at = (last.at * last.weight + pool.at * pool.weight) / (last.weight + pool.weight);
      pool.weight += last.weight;
      pool.count += last.count;
      pools.pop();
    }
    pools.push(pool);
  }
  const places = pools.flatMap(({ at, count }) => Array<number>(count).fill(at));
  for (const [i, s] of row.entries()) s.x = places[i] + starts[i];
}

/** A link's points: straight through each row, so that it turns only in the gaps. */
function route(chain: Slot[], offsets: (number | null)[], tallest: Map<number, number>): Point[] {
  const last = chain.length - 1;
  return chain.flatMap((s, n) => {
    const half = (tallest.get(s.y) ?? 0) / 2;
    if (n > 0 && n < last) return [-half, half].map((dy) => ({ x: s.x, y: s.y + dy }));
    const reach = Math.max(1, s.width / 2 - 14);
    const towards = chain[n ? last - 1 : 1].x - s.x;
    const x = s.x + (offsets[n ? 1 : 0] ?? (s.width && reach * Math.tanh(towards / (reach * 3))));
    const own = s.height / 2;
    return (n ? [-half, -own] : [own, half]).map((dy) => ({ x, y: s.y + dy }));
  });
}
