/** The graph: drawing, panning and zooming. */

import { select } from "d3-selection";
import { type D3ZoomEvent, zoom, zoomIdentity, zoomTransform } from "d3-zoom";
import type { App } from "../app";
import { button, div, fill, h, hasFocus, icon, iconButton, svg } from "../dom";
import { clamp, groupLabel } from "../format";
import { ROOT } from "../types";
import { paint, sizeOf, stackBox, stubBox, tensorBox } from "./boxes";
import { Folding, type Item } from "./folding";
import { help } from "./keys";
import type { Rect } from "./layered";
import { curve, frameKey, type Layout, place } from "./layout";
import { LiveControls } from "./live";
import { Walker } from "./walker";

/** Below this scale the boxes cannot be read, so only the user zooms out further. */
const READABLE = 0.75;
/** Down to this one, it is better to see an opened group's whole width. */
const LEGIBLE = 0.6;
const HEAD_INSET = 16;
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
  private heads = new Map<HTMLElement, Rect>();
  /** Until the view is moved, it keeps `framed` on screen, whatever the pane's size. */
  private untouched = true;
  private framed = ROOT;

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
      f: () => this.fitAll(),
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
      const { group } = (event.target as HTMLElement).dataset;
      this.surface.focus({ preventScroll: true });
      if (group && event.key.startsWith("Arrow"))
        walker.enter(Number(group), ["ArrowUp", "ArrowLeft"].includes(event.key));
      else keys[event.key]();
    });
    this.enableZoom();

    app.on(["structure"], () => {
      this.folding.rebuild();
      if (app.selection !== null) this.folding.reveal(app.selection);
      this.draw();
      if (this.untouched) this.frame(this.framed);
      this.showSelection();
    });
    app.on(["filter"], () => {
      this.draw();
      this.frame(this.folding.newest());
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
        this.slideHeads();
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
    this.heads = new Map();
    const frames = visible.open.map((group) => {
      const label = groupLabel(groups[group]);
      const fold = button(div("gg-line", icon("down"), label), () => this.toggle(group, false), {
        class: "gg-frame-head",
        "aria-label": `Fold ${label}`,
        title: groups[group].function && `built by ${groups[group].function}`,
      });
      this.heads.set(fold, this.layout.rects.get(frameKey(group)) as Rect);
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
    this.slideHeads();
    this.paint();
  }

  /** A frame's label stays in sight when the frame's left edge is not. */
  private slideHeads(): void {
    const { x, k } = zoomTransform(this.surface);
    for (const [head, frame] of this.heads)
      head.style.left = `${HEAD_INSET + clamp(-x / k - frame.x, 0, frame.width - 160)}px`;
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
    this.frame(open ? group : this.app.structure.groups[group].parent);
  }

  private foldAll(): void {
    this.folding.closeAll();
    this.draw();
    this.frame(ROOT);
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

  private fitAll(): void {
    this.untouched = false;
    this.fit({ x: 0, y: 0, ...this.layout }, 0.03, 0.03);
  }

  /** Brings an open group on screen, or the whole graph, and keeps it there. */
  private frame(group: number): void {
    const rect = this.layout.rects.get(frameKey(group));
    this.untouched = true;
    this.framed = rect ? group : ROOT;
    this.fit(rect ?? { x: 0, y: 0, ...this.layout }, LEGIBLE, READABLE);
  }

  /** Shows all of a rectangle, or its top if its width or height needs less than these scales. */
  private fit(rect: Rect, forWidth: number, forHeight: number): void {
    const [width, height] = [this.surface.clientWidth, this.surface.clientHeight - TOP - MARGIN];
    if (!width) return;
    const room = width - 2 * MARGIN;
    const k = Math.min(
      1,
      Math.max(forWidth, room / rect.width),
      Math.max(forHeight, height / rect.height),
    );
    let middle = rect.x + rect.width / 2;
    const half = room / k / 2;
    if (rect.width > 2 * half) {
      // Too wide to show whole: centre on the middle one of its boxes that will be in sight.
      const seen = [...this.boxes.keys()]
        .map(({ key }) => this.layout.rects.get(key) as Rect)
        .filter(({ x, y }) => x >= rect.x && x < rect.x + rect.width && y >= rect.y)
        .filter(({ y }) => y < rect.y + height / k / 2)
        .map((box) => box.x + box.width / 2)
        .sort((a, b) => a - b);
      middle = clamp(seen[seen.length >> 1] ?? middle, rect.x + half, rect.x + rect.width - half);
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
    if (this.untouched || !size.width) this.frame(this.framed);
    else this.move(x + (width - size.width) / 2, y, k);
    if (!size.width) this.showSelection(this.layout.height * READABLE > height);
    else if (wasInSight) this.showSelection();
  }
}
