/** Walking the graph with the arrow keys, and the list of all keys. */

import type { App } from "../app";
import { div, h, icon } from "../dom";

type Direction = "sources" | "consumers";

export class Walker {
  /** The other tensors that the last move could have gone to. */
  private siblings: number[] = [];

  constructor(private readonly app: App) {}

  follow(direction: Direction): void {
    const { app } = this;
    const { nodes, names } = app.structure;
    if (!names.length) return;
    if (app.selection === null)
      this.siblings = [direction === "sources" ? (nodes || names.length) - 1 : 0];
    else if (nodes) this.siblings = this.neighbours(app.selection, direction);
    else
      this.siblings = [app.selection + (direction === "sources" ? -1 : 1)].filter(
        (i) => i in names,
      );
    if (this.siblings.length) app.select(this.siblings[0]);
  }

  sideways(by: number): void {
    const { selection } = this.app;
    if (selection === null) return;
    if (!this.siblings.includes(selection)) {
      const [consumer] = this.neighbours(selection, "consumers");
      this.siblings = consumer === undefined ? [selection] : this.neighbours(consumer, "sources");
    }
    const next = this.siblings.at((this.siblings.indexOf(selection) + by) % this.siblings.length);
    if (next !== undefined) this.app.select(next);
  }

  /** The nearest tensors that are not hidden, computed ones first. */
  private neighbours(index: number, direction: Direction): number[] {
    const { app } = this;
    const links = direction === "sources" ? app.structure.sources : app.consumers;
    const reached = new Set(links[index]);
    for (const other of reached)
      if (app.isHidden(other)) for (const next of links[other]) reached.add(next);
    const isLeaf = (i: number) => Number(i >= app.structure.nodes);
    return [...reached].filter((i) => !app.isHidden(i)).sort((a, b) => isLeaf(a) - isLeaf(b));
  }
}

const KEYS = [
  ["↑ ↓", "Go to a source or a consumer"],
  ["← →", "Go to the other sources or consumers"],
  ["/", "Search"],
  ["F", "Fit the graph"],
  ["X", "Fold all"],
  ["Esc", "Close the tensor"],
  ["Ctrl + wheel", "Zoom the graph or the heatmap"],
  ["Shift + drag", "Select part of a tensor"],
];
const LIVE_KEYS = [
  ["S B", "Step forward or back"],
  ["C R", "Continue, or run to the selection"],
];

export function help(app: App): HTMLElement {
  const rows = [...KEYS, ...(app.host.live ? LIVE_KEYS : [])].flatMap(([key, text]) => [
    h("kbd", {}, key),
    div("", text),
  ]);
  const summary = h(
    "summary",
    { class: "gg-button gg-square", "aria-label": "Keys", title: "Keys" },
    icon("help"),
  );
  return h("details", { class: "gg-help" }, summary, div("gg-popover", ...rows));
}
