/** Places boxes, frames and edges. */

import { Graph, layout } from "@dagrejs/dagre";
import { type Group, ROOT } from "../types";
import type { Item, Visible } from "./folding";

export interface Size {
  width: number;
  height: number;
}
export interface Point {
  x: number;
  y: number;
}
export type Rect = Point & Size;

export interface Layout extends Size {
  /** By an item's key, or by `frameKey` for an open group. */
  rects: Map<string, Rect>;
  edges: { from: string; to: string; points: Point[] }[];
}

export const frameKey = (group: number) => `g${group}`;
const HEADER = 30;

export function place(visible: Visible, groups: Group[], size: (item: Item) => Size): Layout {
  if (!visible.edges.length) return column(visible, groups, size);
  const graph = new Graph({ compound: true });
  graph.setGraph({ nodesep: 14, edgesep: 10, ranksep: 26 });
  for (const group of visible.open) graph.setNode(frameKey(group), {});
  for (const group of visible.open) {
    if (groups[group].parent !== ROOT)
      graph.setParent(frameKey(group), frameKey(groups[group].parent));
  }
  for (const item of visible.items) {
    graph.setNode(item.key, size(item));
    if (item.parent !== ROOT) graph.setParent(item.key, frameKey(item.parent));
  }
  for (const [from, to] of visible.edges) graph.setEdge(from, to, {});
  layout(graph);

  const rects = new Map<string, Rect>();
  for (const key of graph.nodes()) {
    const { x, y, width, height } = graph.node(key);
    rects.set(key, { x: x - width / 2, y: y - height / 2, width, height });
  }
  const edges = visible.edges.map(([from, to]) => {
    const [a, b] = [rects.get(from) as Rect, rects.get(to) as Rect];
    const points: Point[] = graph.edge(from, to).points;
    if (a.y + a.height > b.y) return { from, to, points }; // it runs upwards, closing a cycle
    const bends = points.slice(1, -1);
    const start = { x: port(a, bends[0]), y: a.y + a.height };
    const end = { x: port(b, bends.length > 1 ? bends[bends.length - 1] : start), y: b.y };
    return { from, to, points: [start, ...(bends.length > 1 ? bends : []), end] };
  });
  const { width = 0, height = 0 } = graph.graph();
  return { rects, edges, width, height };
}

/** Where on a box's top or bottom an edge attaches: a little towards where it is heading. */
function port(rect: Rect, towards: Point): number {
  const middle = rect.x + rect.width / 2;
  const reach = rect.width / 2 - 14;
  return middle + reach * Math.tanh((towards.x - middle) / (reach * 3));
}

/** A smooth path through an edge's points, leaving and arriving vertically. */
export function curve(points: Point[]): string {
  const rest = points.slice(1).map(({ x, y }, i) => {
    const middle = (points[i].y + y) / 2;
    return `C${points[i].x},${middle} ${x},${middle} ${x},${y}`;
  });
  const [end, before] = [points[points.length - 1], points[points.length - 2]];
  const back = end.y >= before.y ? -4 : 4;
  return `M${points[0].x},${points[0].y}${rest.join("")}m-3,${back}l3,${-back}l3,${back}`;
}

/** Tensors with no edges between them, such as a model file's, are a list. */
function column(visible: Visible, groups: Group[], size: (item: Item) => Size): Layout {
  const rects = new Map<string, Rect>();
  const width = Math.max(0, ...visible.items.map((item) => size(item).width));
  let y = 0;
  const list = (parent: number, depth: number) => {
    const order = (item: Item) => (item.groups ? groups[item.groups[0]].first : -1);
    const own = visible.items
      .filter((item) => item.parent === parent)
      .map((item) => ({ at: order(item), item, group: ROOT }));
    const frames = visible.open
      .filter((g) => groups[g].parent === parent)
      .map((group) => ({ at: groups[group].first, item: null, group }));
    for (const { item, group } of [...own, ...frames].sort((a, b) => a.at - b.at)) {
      const top = y;
      if (item) {
        y += size(item).height;
        rects.set(item.key, { x: 0, y: top, width, height: y - top });
      } else {
        y += HEADER;
        list(group, depth + 1);
        const margin = Math.max(4, 16 - 4 * depth);
        rects.set(frameKey(group), {
          x: -margin,
          y: top + 8,
          width: width + 2 * margin,
          height: y - top - 4,
        });
        y += 6;
      }
      y += 8;
    }
  };
  list(ROOT, 0);
  return { rects, edges: [], width, height: y };
}
