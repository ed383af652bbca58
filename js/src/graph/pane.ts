/** The graph: drawing, panning and zooming. */

import { select } from "d3-selection";
import { type D3ZoomEvent, zoom, zoomIdentity, zoomTransform } from "d3-zoom";
import type { App } from "../app";
import { button, div, fill, h, hasFocus, icon, iconButton, svg } from "../dom";
import { clamp, groupLabel } from "../format";
import { paint, sizeOf, stackBox, stubBox, tensorBox } from "./boxes";
import { Folding, type Item } from "./folding";
import { help, Walker } from "./keys";
import type { Rect } from "./layered";
import { curve, frameKey, type Layout, place } from "./layout";
import { LiveControls } from "./live";

/** Below this scale the boxes cannot be read, so only the user zooms out further. */
const READABLE = 0.75;
const MARGIN = 24;
const TOP = 52;

export class GraphPane {
  readonly element: HTMLElement;
  private readonly world = div("gg-world");
  private readonly surface = h(
    "div",
    { class: "gg-surface", tabindex: 0, role: "application", "aria-label": "Graph" },
    this.world,
  );
  private readonly zoom = zoom<HTMLElement, unknown>();
  private readonly folding: Folding;
  private layout: Layout = { rects: new Map(), edges: [], width: 0, height: 0 };
  private boxes = new Map<Item, HTMLElement>();
  private paths: SVGElement[] = [];
  private size = { width: 0, height: 0 };
  /** Until the view is moved, it follows the pane's size. */
  private untouched = true;

  constructor(private readonly app: App) {
    this.folding = new Folding(app);
    const live = app.host.live ? new LiveControls(app) : null;
    const walker = new Walker(app);
    const keys: Record<string, () => unknown> = {
      ...live?.keys,
      ArrowUp: () => walker.follow("sources"),
      ArrowDown: () => walker.follow("consumers"),
      ArrowLeft: () => walker.sideways(-1),
      ArrowRight: () => walker.sideways(1),
      Escape: () => app.select(null),
      "+": () => this.scale(1.3),
      "=": () => this.scale(1.3),
      "-": () => this.scale(1 / 1.3),
      f: () => this.fit(0),
      x: () => this.foldAll(),
    };
    const corner = div(
      "gg-float gg-zoom",
      help(app),
      iconButton("fold", "Fold all", keys.x, "X"),
      iconButton("fit", "Fit the graph", keys.f, "F"),
      iconButton("minus", "Zoom out", keys["-"], "−"),
      iconButton("plus", "Zoom in", keys["+"], "+"),
    );
    this.element = div("gg-graph", this.surface, live?.element, corner);
    this.element.addEventListener("keydown", (event) => {
      const typing = event.target instanceof HTMLInputElement;
      if (typing || event.ctrlKey || event.metaKey || event.altKey || !keys[event.key]) return;
      event.preventDefault();
      this.surface.focus({ preventScroll: true });
      keys[event.key]();
    });
    this.enableZoom();

    app.on(["structure"], () => {
      this.folding.rebuild();
      if (app.selection !== null) this.folding.reveal(app.selection);
      this.draw();
      if (this.untouched) this.fit(READABLE);
      this.showSelection();
    });
    app.on(["filter"], () => {
      this.draw();
      const frames = [...this.layout.rects].filter(([key]) => key[0] === "g");
      this.fit(READABLE, frames.at(-1)?.[1]);
      this.showSelection();
    });
    app.on(["selection"], () => {
      const { selection } = app;
      const drawn = selection === null || this.layout.rects.has(`t${selection}`);
      const stale = [...this.boxes.keys()].some(
        ({ tensor }) => tensor !== undefined && app.isHidden(tensor),
      );
      if ((selection !== null && this.folding.reveal(selection)) || !drawn || stale) this.draw();
      this.showSelection(!drawn);
      // A pan within the same layout glides, so that the eye can follow it.
      this.world.classList.toggle("gg-gliding", drawn && !stale);
    });
    app.on(["selection", "colours", "theme"], () => this.paint());
    app.onResize(this.surface, () => this.resized());
  }

  private enableZoom(): void {
    const { surface, world } = this;
    this.zoom
      .scaleExtent([0.03, 2.5])
      .clickDistance(4)
      .wheelDelta((event: WheelEvent) =>
        clamp(-event.deltaY * (event.deltaMode ? 0.1 : 0.01), -0.35, 0.35),
      )
      .filter((event: WheelEvent) =>
        event.type === "wheel"
          ? event.ctrlKey || event.metaKey
          : !event.button && event.type !== "dblclick",
      )
      .on("zoom", ({ transform: { x, y, k }, sourceEvent }: D3ZoomEvent<HTMLElement, unknown>) => {
        if (sourceEvent) this.untouched = false;
        world.classList.remove("gg-gliding");
        world.style.transform = `translate(${Math.round(x)}px, ${Math.round(y)}px) scale(${k})`;
        surface.style.backgroundPosition = `${x}px ${y}px`;
      });
    select<HTMLElement, unknown>(surface).call(this.zoom);
    surface.addEventListener("pointerdown", () => surface.focus({ preventScroll: true }));
    world.addEventListener("focusin", ({ target }) => {
      const [item] = [...this.boxes].find(([, box]) => box.contains(target as Node)) ?? [];
      const tabbedTo = (target as Element).matches(":focus-visible");
      if (item && tabbedTo) this.bringIntoSight(this.layout.rects.get(item.key) as Rect, false);
    });
    // The wheel scrolls the notebook until the graph has been clicked.
    const onWheel = (event: WheelEvent) => {
      if (event.ctrlKey || event.metaKey || !hasFocus(this.element)) return;
      event.preventDefault();
      const { x, y, k } = zoomTransform(surface);
      const unit = event.deltaMode ? 20 : 1;
      this.untouched = false;
      this.move(x - event.deltaX * unit, y - event.deltaY * unit, k);
    };
    surface.addEventListener("wheel", onWheel, { passive: false });
  }

  private draw(): void {
    const { app } = this;
    const { groups, nodes } = app.structure;
    const visible = this.folding.visible();
    this.layout = place(visible, groups, (item) => sizeOf(app, item));
    const placed = (element: HTMLElement, key: string) => {
      const { x, y, width, height } = this.layout.rects.get(key) as Rect;
      Object.assign(element.style, {
        left: `${x}px`,
        top: `${y}px`,
        width: `${width}px`,
        height: `${height}px`,
      });
      return element;
    };
    const frames = visible.open.map((group) => {
      const label = groupLabel(groups[group]);
      const fold = button(div("gg-line", icon("down"), label), () => this.toggle(group, false), {
        class: "gg-frame-head",
        "aria-label": `Fold ${label}`,
      });
      return placed(div("gg-frame", fold), frameKey(group));
    });
    this.boxes = new Map(
      visible.items.map((item) => {
        const { tensor, groups = [], stub } = item;
        const box =
          tensor === undefined
            ? stackBox(app, groups, (g) => this.toggle(g, true))
            : (stub ? stubBox : tensorBox)(app, tensor);
        return [item, placed(box, item.key)];
      }),
    );
    const fromLeaf = (key: string) =>
      key[0] === "r" || (key[0] === "t" && Number(key.slice(1)) >= nodes);
    this.paths = this.layout.edges.map(({ from, points }) =>
      svg("path", { d: curve(points), class: fromLeaf(from) && "gg-faint" }),
    );
    const hadFocus = hasFocus(this.world);
    fill(
      this.world,
      ...frames,
      svg("svg", { class: "gg-edges" }, ...this.paths),
      ...this.boxes.values(),
    );
    if (hadFocus) this.surface.focus({ preventScroll: true });
    this.paint();
  }

  private paint(): void {
    paint(this.app, this.boxes);
    const key = `t${this.app.selection}`;
    for (const [i, { from, to }] of this.layout.edges.entries())
      this.paths[i].classList.toggle("gg-lit", from === key || to === key);
  }

  private toggle(group: number, open: boolean): void {
    if (open) this.folding.unfold(group);
    else this.folding.fold(group);
    this.draw();
    const frame = this.layout.rects.get(frameKey(group));
    this.untouched = !frame;
    this.fit(READABLE, frame);
  }

  private foldAll(): void {
    this.folding.closeAll();
    this.draw();
    this.untouched = true;
    this.fit(READABLE);
  }

  private move(x: number, y: number, k: number): void {
    select<HTMLElement, unknown>(this.surface).call(
      this.zoom.transform,
      zoomIdentity.translate(x, y).scale(k),
    );
  }

  private scale(factor: number): void {
    this.untouched = false;
    select<HTMLElement, unknown>(this.surface).call(this.zoom.scaleBy, factor);
  }

  /** Shows all of a rectangle, or its top if that would take a scale below `least`. */
  private fit(least: number, rect: Rect = { x: 0, y: 0, ...this.layout }): void {
    const [width, height] = [this.surface.clientWidth, this.surface.clientHeight - TOP - MARGIN];
    if (!width) return;
    const k = clamp(
      Math.min((width - 2 * MARGIN) / rect.width, height / rect.height),
      Math.max(least, 0.03),
      1,
    );
    let middle = rect.x + rect.width / 2;
    if (rect.width * k > width) {
      // Too wide to show whole: centre on the boxes that will be in sight.
      const seen = [...this.boxes.keys()]
        .map(({ key }) => this.layout.rects.get(key) as Rect)
        .filter(({ y }) => y >= rect.y && y < rect.y + height / k / 2);
      if (seen.length) middle = seen.reduce((sum, r) => sum + r.x + r.width / 2, 0) / seen.length;
    }
    this.move(
      width / 2 - middle * k,
      TOP + Math.max(0, (height - rect.height * k) / 2) - rect.y * k,
      k,
    );
  }

  private showSelection(centre = false): void {
    const rect = this.layout.rects.get(`t${this.app.selection}`);
    if (rect) this.bringIntoSight(rect, centre);
  }

  /** Pans by as little as shows a box with some of its surroundings, or else centres it. */
  private bringIntoSight(rect: Rect, centre: boolean): void {
    const { clientWidth: width, clientHeight: height } = this.surface;
    if (!width) return;
    if (this.size.width && this.size.width !== width) this.resized(); // the observer comes later
    const { x, y, k } = zoomTransform(this.surface);
    const scale = centre ? Math.max(k, 0.9) : k;
    const along = (
      at: number,
      start: number,
      size: number,
      room: number,
      whole: number,
      edge: number,
    ) => {
      const [low, high] = [edge - start * scale, room - 12 - (start + size) * scale];
      if (!centre && at >= low && at <= high) return at;
      const spare = Math.max(0, (high - low) / 2);
      const margin = centre ? spare : Math.min(spare, 110);
      const wanted = clamp(at, low + margin, high - margin);
      // There is no point in showing emptiness beyond the graph.
      const ends = [edge + 12, room - MARGIN - whole * scale];
      return clamp(wanted, Math.min(...ends), Math.max(...ends));
    };
    const left = along(x, rect.x, rect.width, width, this.layout.width, 4);
    const top = along(y, rect.y, rect.height, height, this.layout.height, TOP - 12);
    if (left === x && top === y && scale === k) return;
    this.untouched = false;
    this.move(left, top, scale);
  }

  private resized(): void {
    const { clientWidth: width, clientHeight: height } = this.surface;
    const { x, y, k } = zoomTransform(this.surface);
    const rect = this.layout.rects.get(`t${this.app.selection}`);
    const seen = (at: number, size: number, room: number) => at + size * k > 0 && at < room;
    const { size } = this;
    this.size = { width, height };
    const wasInSight =
      rect &&
      seen(x + rect.x * k, rect.width, size.width) &&
      seen(y + rect.y * k, rect.height, size.height);
    if (this.untouched || !size.width) this.fit(READABLE);
    else this.move(x + (width - size.width) / 2, y, k);
    if (!size.width) this.showSelection(this.layout.height * READABLE > height);
    else if (wasInSight) this.showSelection();
  }
}
