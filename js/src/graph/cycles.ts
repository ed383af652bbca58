/** Lays out one flat graph, in which folding may have made cycles. */

import { type Arranged, arrangeDownwards, type Link, POINT, type Vertex } from "./layered";

/**
 * A link that closes a cycle leaves its source downwards too, turns, passes beside all that lies
 * between, and turns again into the top of its consumer.
 */
export function arrange(vertices: Map<string, Vertex>, links: Link[]): Arranged {
  const closing = closingLinks(links);
  const [all, downward] = [new Map(vertices), [] as Link[]];
  const starts = links.map((link, i) => {
    if (!closing.has(link)) return downward.push(link) - 1;
    const [below, above] = [`below ${i}`, `above ${i}`];
    for (const turn of [below, above]) all.set(turn, POINT);
    downward.push(
      { from: link.from, to: below, offsets: [link.offsets[0], null] },
      { from: above, to: below, offsets: [] },
      { from: above, to: link.to, offsets: [null, link.offsets[1]] },
    );
    return downward.length - 3;
  });
  const { rects, routes, ...size } = arrangeDownwards(all, downward);
  return {
    ...size,
    rects: new Map([...rects].filter(([key]) => vertices.has(key))),
    routes: starts.map((at, i) =>
      closing.has(links[i])
        ? [...routes[at], ...routes[at + 1].toReversed(), ...routes[at + 2]]
        : routes[at],
    ),
  };
}

function closingLinks(links: Link[]): Set<Link> {
  const leaving = new Map<string, Link[]>();
  for (const link of links) leaving.set(link.from, [...(leaving.get(link.from) ?? []), link]);
  const [closing, seen, path] = [new Set<Link>(), new Set<string>(), new Set<string>()];
  const visit = (key: string) => {
    seen.add(key);
    path.add(key);
    for (const link of leaving.get(key) ?? []) {
      if (path.has(link.to)) closing.add(link);
      else if (!seen.has(link.to)) visit(link.to);
    }
    path.delete(key);
  };
  for (const { from } of links) if (!seen.has(from)) visit(from);
  return closing;
}
