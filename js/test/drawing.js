/** What is wrong with a graph's drawing or with walking it, in words. */

import { sizeOf } from "../src/graph/boxes";
import { Folding } from "../src/graph/folding";
import { frameKey, place } from "../src/graph/layout";
import { Walker } from "../src/graph/walker";
import { appOf } from "./graphs";

const TOUCH = 0.75; // rows are placed to the nearest pixel
const STEPS = [...Array(17).keys()].map((n) => n / 16);

/** Points on the curve that `curve` draws from one point to the next. */
function along(a, b) {
  return STEPS.map((t) => ({
    x: a.x + (b.x - a.x) * t * t * (3 - 2 * t),
    y: a.y + (b.y - a.y) * (1.5 * t * (1 - t) + t ** 3),
  }));
}

/** Whether the piece of an edge from `a` to `b` passes through a rectangle's inside. */
function crosses(a, b, { x, y, width, height }) {
  const meets = (p, q) =>
    Math.max(p.x, q.x) > x + TOUCH &&
    Math.min(p.x, q.x) < x + width - TOUCH &&
    Math.max(p.y, q.y) > y + TOUCH &&
    Math.min(p.y, q.y) < y + height - TOUCH;
  return meets(a, b) && along(a, b).some((p, i, all) => i > 0 && meets(all[i - 1], p));
}

/** The edges that run behind a box, or through a frame that holds neither of their ends. */
export async function crossings(structure, open, hidden = false) {
  const app = await appOf(structure);
  app.hidden = { view: hidden, weight: hidden };
  const folding = new Folding(app);
  folding.rebuild();
  for (const group of open) folding.unfold(group);
  const visible = folding.visible();
  const { rects, edges } = place(visible, structure.groups, (item) => sizeOf(app, item));
  const frames = new Map(
    visible.items.map(({ key, parent }) => [key, folding.ancestors(parent).map(frameKey)]),
  );
  return edges.flatMap(({ from, to, points }) =>
    [...rects]
      .filter(([key]) => !frames.get(from).includes(key) && !frames.get(to).includes(key))
      .filter(([, rect]) => points.some((p, i) => i > 0 && crosses(points[i - 1], p, rect)))
      .map(([key]) => `${from} to ${to} crosses ${key} with [${open}] open`),
  );
}

/** The tensors that the arrow keys never reach, and those from which none of them leads on. */
export async function deadEnds(structure, hidden = false) {
  const app = await appOf(structure);
  app.hidden = { view: hidden, weight: hidden };
  const walker = new Walker(app);
  const [reached, problems] = [new Set([null]), []];
  for (const start of reached) {
    for (const direction of ["sources", "consumers"]) {
      app.select(start);
      walker.follow(direction);
      if (app.selection === start) problems.push(`no ${direction} from ${structure.names[start]}`);
      for (const seen = new Set(); !seen.has(app.selection) && seen.size < 99; walker.sideways(1)) {
        seen.add(app.selection);
        reached.add(app.selection);
      }
    }
  }
  app.select(null);
  const missed = structure.names.filter((_, i) => !reached.has(i) && !app.isHidden(i));
  return { missed, stuck: problems };
}
