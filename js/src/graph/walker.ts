/**
 * Walking the graph with the arrow keys. Up and down keep to the longest path, so they lead from
 * the tokens to the result and back. Where a branch ends, the walk goes on in execution order.
 */

import type { App } from "../app";
import { ROOT } from "../types";

type Direction = "sources" | "consumers";

interface Chart {
  /** Execution order, with each leaf just before its first consumer. */
  order: number[];
  /** How many tensors lie on the longest path from each, in either direction. */
  reach: Record<Direction, number[]>;
}

export class Walker {
  /** The other tensors that the last move could have gone to. */
  private siblings: number[] = [];
  private charted: Chart | null = null;

  constructor(private readonly app: App) {
    app.on(["structure"], () => {
      [this.siblings, this.charted] = [[], null];
    });
  }

  follow(direction: Direction): void {
    const { selection } = this.app;
    const by = direction === "sources" ? -1 : 1;
    this.siblings = selection === null ? [] : this.neighbours(selection, direction);
    if (this.siblings.length) {
      this.app.select(this.siblings[0]);
      return;
    }
    const next = this.inOrder(by);
    if (next === undefined) return;
    // Every tensor leads to one of the ends, so from these all can be reached.
    if (by > 0 && selection !== null && this.app.structure.nodes)
      this.siblings = [...new Set([next, ...this.ends()])];
    this.app.select(next);
  }

  sideways(by: number): void {
    const { selection } = this.app;
    if (selection !== null && !this.siblings.includes(selection)) {
      const [consumer] = this.neighbours(selection, "consumers");
      this.siblings = consumer === undefined ? this.ends() : this.neighbours(consumer, "sources");
    }
    const place = selection === null ? -1 : this.siblings.indexOf(selection);
    const hasOthers = place >= 0 && this.siblings.length > 1;
    const next = hasOthers
      ? this.siblings.at((place + by) % this.siblings.length)
      : this.inOrder(by);
    if (next !== undefined) this.app.select(next);
  }

  /** From a folded box, to its first node or its last. */
  enter(group: number, fromEnd: boolean): void {
    const { parents, groups, nodes } = this.app.structure;
    const isInside = (g: number): boolean =>
      g !== ROOT && (g === group || isInside(groups[g].parent));
    const own = this.chart().order.filter((i) => isInside(parents[i]) && (i < nodes || !nodes));
    const shown = own.filter((i) => !this.app.isHidden(i));
    const next = (shown.length ? shown : own).at(fromEnd ? -1 : 0);
    if (next !== undefined) this.app.select(next);
  }

  /** The next node before or after the selection, or the selection itself if it is the last. */
  private inOrder(by: number): number | undefined {
    const { selection, structure } = this.app;
    const order = by > 0 ? this.chart().order : this.chart().order.toReversed();
    const further = order.slice(selection === null ? 0 : order.indexOf(selection) + 1);
    const isStop = (i: number) =>
      !structure.nodes || (i < structure.nodes && !this.app.isHidden(i));
    return further.find(isStop) ?? selection ?? further[0];
  }

  /** The tensors from which nothing on screen is computed. */
  private ends(): number[] {
    const isEnd = (i: number) => !this.app.isHidden(i) && !this.neighbours(i, "consumers").length;
    return this.chart().order.filter(isEnd);
  }

  /** The nearest tensors that are not hidden; first the one that leads furthest. */
  private neighbours(index: number, direction: Direction): number[] {
    const { app } = this;
    const links = direction === "sources" ? app.structure.sources : app.consumers;
    const reached = new Set(links[index]);
    for (const other of reached)
      if (app.isHidden(other)) for (const next of links[other]) reached.add(next);
    const reach = this.chart().reach[direction];
    const isWeight = (i: number) => Number(app.kind(i).role === "weight");
    return [...reached]
      .filter((i) => !app.isHidden(i))
      .sort((a, b) => reach[b] - reach[a] || isWeight(a) - isWeight(b));
  }

  private chart(): Chart {
    if (this.charted) return this.charted;
    const { sources, nodes } = this.app.structure;
    const placed = new Set<number>();
    for (const [index, own] of sources.entries()) {
      for (const source of own) if (source >= nodes) placed.add(source);
      placed.add(index);
    }
    const order = [...placed];
    const longest = (steps: number[], links: number[][]) => {
      const lengths = new Array<number>(steps.length).fill(1);
      for (const i of steps)
        for (const other of links[i]) lengths[i] = Math.max(lengths[i], lengths[other] + 1);
      return lengths;
    };
    const consumers = longest(order.toReversed(), this.app.consumers);
    this.charted = { order, reach: { sources: longest(order, sources), consumers } };
    return this.charted;
  }
}
