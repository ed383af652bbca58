/** Places boxes, frames and edges. Each open group is laid out alone, and is a box in its parent. */

import { type Group, ROOT } from "../types";
import { arrange } from "./cycles";
import type { Item, Visible } from "./folding";
import type { Arranged, Link, Point, Rect, Size, Vertex } from "./layered";

export interface Layout extends Size {
  /** By an item's key, or by `frameKey` for an open group. */
  rects: Map<string, Rect>;
  edges: { from: string; to: string; points: Point[] }[];
}

/** The inside of an open group. Edges enter and leave through ports on its top and bottom. */
interface Level {
  vertices: Map<string, Vertex>;
  links: Link[];
  /** Each link's place in `links`. */
  places: Map<string, number>;
}

export const frameKey = (group: number) => `g${group}`;
const HEADER = 30;
const PADDING = 18;

export function place(visible: Visible, groups: Group[], size: (item: Item) => Vertex): Layout {
  if (!visible.edges.length) return column(visible, groups, size);
  const levels = new Map<number, Level>(
    [ROOT, ...visible.open].map((g) => [g, { vertices: new Map(), links: [], places: new Map() }]),
  );
  const level = (group: number) => levels.get(group) as Level;
  const inside = (group: number) => visible.open.filter((g) => groups[g].parent === group);
  const paths = new Map<string, number[]>();
  for (const item of visible.items) {
    level(item.parent).vertices.set(item.key, size(item));
    const path = [item.parent];
    while (path[0] !== ROOT) path.unshift(groups[path[0]].parent);
    paths.set(item.key, path);
  }

  // An edge is one link on each level that it passes through; edges from one source share ports.
  const ports = new Map<Link, ([number, string] | null)[]>();
  const legs = visible.edges.map(([from, to]) => {
    const [up, down] = [paths.get(from), paths.get(to)] as number[][];
    const common = up.findLastIndex((group, depth) => group === down[depth]);
    const [exit, entry] = [`out ${from}`, `in ${from}`];
    const end = (path: number[], depth: number, key: string) =>
      depth + 1 in path ? frameKey(path[depth + 1]) : key;
    const leg = (depth: number, leaving: boolean, entering: boolean): [number, number] => {
      const group = (leaving ? up : down)[depth];
      const { vertices, links, places } = level(group);
      if (!leaving) vertices.set(entry, { width: 0, height: 0, pinned: "top" });
      if (!entering) vertices.set(exit, { width: 0, height: 0, pinned: "bottom" });
      const link = {
        from: leaving ? end(up, depth, from) : entry,
        to: entering ? end(down, depth, to) : exit,
        offsets: [],
      };
      const name = `${from} ${link.from} ${link.to}`;
      if (!places.has(name)) {
        places.set(name, links.push(link) - 1);
        ports.set(link, [
          leaving && depth + 1 in up ? [up[depth + 1], exit] : null,
          entering && depth + 1 in down ? [down[depth + 1], entry] : null,
        ]);
      }
      return [group, places.get(name) as number];
    };
    const deeper = (path: number[]) => [...path.keys()].slice(common + 1);
    return [
      ...deeper(up)
        .reverse()
        .map((d) => leg(d, true, false)),
      leg(common, true, true),
      ...deeper(down).map((d) => leg(d, false, true)),
    ];
  });

  const arranged = new Map<number, Arranged & { top: number }>();
  const measure = (group: number): Size => {
    const { vertices, links } = level(group);
    for (const child of inside(group)) vertices.set(frameKey(child), measure(child));
    for (const link of links) {
      link.offsets = (ports.get(link) ?? []).map((port) => {
        const child = port && arranged.get(port[0]);
        return child ? (child.rects.get(port[1]) as Rect).x - child.width / 2 : null;
      });
    }
    const margin = (side: string) =>
      group === ROOT || [...vertices.values()].some((v) => v.pinned === side) ? 0 : PADDING;
    const own = { ...arrange(vertices, links), top: margin("top") };
    arranged.set(group, own);
    return { width: own.width + 2 * PADDING, height: own.top + own.height + margin("bottom") };
  };
  const whole = measure(ROOT);

  const rects = new Map<string, Rect>();
  const origins = new Map<number, Point>();
  const moved = <P extends Point>(p: P, group: number): P => {
    const { x, y } = origins.get(group) as Point;
    return { ...p, x: p.x + x, y: p.y + y };
  };
  const settle = (group: number, corner: Point) => {
    const own = arranged.get(group) as Arranged & { top: number };
    origins.set(group, { x: corner.x + PADDING, y: corner.y + own.top });
    for (const [key, rect] of own.rects)
      if (!level(group).vertices.get(key)?.pinned) rects.set(key, moved(rect, group));
    for (const child of inside(group)) settle(child, rects.get(frameKey(child)) as Rect);
  };
  settle(ROOT, { x: 0, y: 0 });
  const edges = visible.edges.map(([from, to], i) => {
    const points = legs[i].flatMap(([group, n]) =>
      (arranged.get(group) as Arranged).routes[n].map((p) => moved(p, group)),
    );
    return { from, to, points };
  });
  return { rects, edges, ...whole };
}

/** A smooth path through an edge's points, leaving and arriving vertically, with an arrowhead. */
export function curve(points: Point[]): string {
  const rest = points.slice(1).map(({ x, y }, i) => {
    const middle = (points[i].y + y) / 2;
    return `C${points[i].x},${middle} ${x},${middle} ${x},${y}`;
  });
  const end = points[points.length - 1];
  const back = (points.findLast(({ y }) => y !== end.y) ?? end).y > end.y ? 4 : -4;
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
