/** Which groups are open, and the boxes and edges that are left to draw. */

import type { App } from "../app";
import { groupLabel } from "../format";
import { ROOT } from "../types";

/** Past this, opening a group folds the one that has been open longest. */
const MOST_BOXES = 400;

export interface Item {
  key: string;
  parent: number;
  /** Either one tensor, or a run of folded groups. */
  tensor?: number;
  groups?: number[];
  /** A small copy of a tensor that many groups use, which spares this one a long edge. */
  stub?: boolean;
}

export interface Visible {
  items: Item[];
  open: number[];
  edges: [string, string][];
}

export class Folding {
  /** Oldest first. */
  private open = new Set<number>();
  /** Those that were opened only to show the selection, and close when it moves on. */
  private readonly borrowed = new Set<number>();
  private labels: string[] = [];
  private children = new Map<number, number[]>();

  constructor(private readonly app: App) {}

  /** Takes up a new graph, keeping open the groups that it shares with the last one. */
  rebuild(): void {
    const { groups } = this.app.structure;
    const kept = new Set(
      [...this.open].filter((g) => !this.borrowed.has(g)).map((g) => this.labels[g]),
    );
    const taken = new Map<string, number>(); // a layer has two norms
    this.labels = groups.map((_, g) => {
      const path = `${this.ancestors(g).map((a) => groupLabel(groups[a]))}`;
      taken.set(path, (taken.get(path) ?? 0) + 1);
      return `${path} ${taken.get(path)}`;
    });
    this.children = new Map([ROOT, ...groups.keys()].map((g) => [g, []]));
    for (const [g, group] of groups.entries()) this.children.get(group.parent)?.push(g);
    for (const own of this.children.values()) {
      own.sort((a, b) => groups[a].series - groups[b].series || groups[a].first - groups[b].first);
    }
    this.closeAll();
    for (const g of groups.keys()) if (kept.has(this.labels[g])) this.unfold(g);
    const top = this.children.get(ROOT) ?? [];
    if (top.length === 1) this.unfold(top[0]);
  }

  ancestors(group: number): number[] {
    const found = [];
    for (let g = group; g !== ROOT; g = this.app.structure.groups[g].parent) found.unshift(g);
    return found;
  }

  unfold(group: number): void {
    const path = this.ancestors(group);
    for (const g of path) {
      this.open.delete(g);
      this.open.add(g);
      this.borrowed.delete(g);
    }
    const sizes = new Map<number, number>();
    for (const parent of this.app.structure.parents)
      sizes.set(parent, (sizes.get(parent) ?? 0) + 1);
    const boxes = () => [...this.open].reduce((sum, g) => sum + (sizes.get(g) ?? 2), 0);
    for (const g of [...this.open]) if (!path.includes(g) && boxes() > MOST_BOXES) this.fold(g);
  }

  fold(group: number): void {
    for (const g of [...this.open]) if (this.ancestors(g).includes(group)) this.open.delete(g);
  }

  /** The group that was opened last and still is. */
  newest(): number {
    return [...this.open].at(-1) ?? ROOT;
  }

  closeAll(): void {
    this.open = new Set();
    this.borrowed.clear();
  }

  /** Opens what hides a tensor; false if nothing did. */
  reveal(index: number): boolean {
    const home = this.app.structure.parents[index];
    const path = this.ancestors(home);
    const closed = path.filter((g) => !this.open.has(g));
    if (!closed.length) return false;
    const stillBorrowed = path.filter((g) => this.borrowed.has(g));
    for (const g of this.borrowed) if (!path.includes(g)) this.fold(g);
    this.borrowed.clear();
    this.unfold(home);
    for (const g of [...closed, ...stillBorrowed]) this.borrowed.add(g);
    return true;
  }

  /** The layer of a layer's part; any other group is its own. */
  private whole(group: number): number {
    const { groups } = this.app.structure;
    const part = this.ancestors(group).find((g) => groups[g].title);
    return part === undefined ? group : groups[part].parent;
  }

  private stubFor(source: string, group: number, stubs: Map<string, Item>): string {
    const { parents, nodes } = this.app.structure;
    if (source[0] !== "t" || group === ROOT) return source;
    const tensor = Number(source.slice(1));
    if (this.ancestors(parents[tensor]).includes(this.whole(group))) return source;
    const users = new Set(this.app.consumers[tensor].map((user) => this.whole(parents[user])));
    if (users.size < (tensor < nodes ? 3 : 2)) return source;
    const key = `r${tensor}-${group}`;
    stubs.set(key, { key, parent: group, tensor, stub: true });
    return key;
  }

  visible(): Visible {
    const { app } = this;
    const { groups, parents, sources, nodes } = app.structure;
    const items: Item[] = [];
    const keyOfFolded = new Map<number, string>();
    for (const parent of [ROOT, ...this.open]) {
      let run: Item | null = null;
      for (const g of this.children.get(parent) ?? []) {
        if (this.open.has(g)) {
          run = null;
          continue;
        }
        if (!run?.groups || groups[run.groups[0]].series !== groups[g].series) {
          run = { key: `s${g}`, parent, groups: [] };
          items.push(run);
        }
        run.groups?.push(g);
        keyOfFolded.set(g, run.key);
      }
    }
    const stacks = groups.map((_, g) =>
      this.ancestors(g)
        .map((a) => keyOfFolded.get(a))
        .find(Boolean),
    );

    // For each tensor, the boxes that stand for it: a hidden one passes on those of its sources.
    const standing: string[][] = new Array(parents.length);
    const stubs = new Map<string, Item>();
    const edges = new Map<string, [string, string]>();
    for (let step = 0; step < parents.length; step++) {
      const index = (step + nodes) % parents.length; // leaves first, then nodes in order
      const from = sources[index].flatMap((source) => standing[source] ?? []);
      if (app.isHidden(index)) {
        standing[index] = [...new Set(from)];
        continue;
      }
      const key = stacks[parents[index]] ?? `t${index}`;
      if (key[0] === "t") items.push({ key, parent: parents[index], tensor: index });
      standing[index] = [key];
      const folded = key[0] === "t" ? null : groups[Number(key.slice(1))];
      const frame = folded ? (folded.title ? folded.parent : ROOT) : parents[index];
      for (const source of from) {
        const start = this.stubFor(source, frame, stubs);
        if (start !== key) edges.set(`${start} ${key}`, [start, key]);
      }
    }
    items.push(...stubs.values());
    const filled = new Set(items.flatMap((item) => this.ancestors(item.parent)));
    return { items, open: [...this.open].filter((g) => filled.has(g)), edges: [...edges.values()] };
  }
}
