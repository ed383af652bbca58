/** A plane of any size, from one pixel for thousands of elements down to the numbers. */

import type { App } from "../app";
import { div, fill, h, iconButton, latest, span } from "../dom";
import { clamp, short } from "../format";
import { swatch } from "../graph/strip";
import { css, gradient, Shades } from "../palette";
import { type Box, EVERY, type Span, type Tile } from "../types";
import { Camera, cellsIn } from "./camera";
import { paintHeatmap } from "./painter";
import { point, sliceText } from "./slice";
import { requestFor, type Subject } from "./subject";

const ARROWS: Record<string, number[]> = {
  ArrowUp: [-1, 0],
  ArrowDown: [1, 0],
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
};

export class Heatmap {
  readonly element: HTMLElement;
  shades = new Shades([]);
  private readonly canvas = h("canvas", {
    tabindex: 0,
    role: "application",
    "aria-label": "Heatmap",
  });
  private readonly legend = div("gg-legend");
  private readonly pointed = div("gg-pointed");
  private readonly camera = new Camera();
  private subject: Subject | null = null;
  private gutter = [16, 40];
  private whole: Tile | null = null;
  private near: Tile | null = null;
  private stale = false;
  private dragged: Box | null = null;
  /** Rows and columns to zoom to as soon as the canvas has a size. */
  private target: number[][] | null = null;

  constructor(
    private readonly app: App,
    private readonly onShades: () => void,
    private readonly onPick: (cell: Box) => void,
  ) {
    const tools = div(
      "gg-line",
      iconButton("fit", "Whole tensor", () => this.zoom(0), "F"),
      iconButton("minus", "Zoom out of the tensor", () => this.zoom(1 / 3), "−"),
      iconButton("plus", "Zoom into the tensor", () => this.zoom(3), "+"),
    );
    this.element = div(
      "gg-heatmap",
      div("gg-canvas", this.canvas),
      div("gg-line gg-under", this.legend, this.pointed, tools),
    );
    this.listen();
    app.on(["theme", "box", "labels"], () => this.paint());
    app.onResize(this.canvas, () => this.moved());
  }

  show(subject: Subject): void {
    const { details, plane, tokens } = subject;
    const lengths = [details.shape[plane.y], details.shape[plane.x]];
    if (
      `${lengths}` !== `${this.camera.lengths}` ||
      details.index !== this.subject?.details.index
    ) {
      Object.assign(this.camera, { lengths, origin: [0, 0], level: 0 });
      this.whole = this.near = this.target = null;
    }
    const numbers = (s: Subject | null) => s && JSON.stringify([s.mode, s.plane]);
    if (numbers(subject) !== numbers(this.subject)) this.canvas.classList.add("gg-outdated");
    const longest =
      tokens && details.tokenAxis === plane.y
        ? tokens.reduce((most, text) => Math.max(most, text.length), 0)
        : details.vocabularyAxis === plane.y
          ? Infinity
          : `${lengths[0]}`.length;
    this.gutter = [16, Math.min(longest, 11) * 6.5 + 10];
    this.element.style.maxHeight = `${lengths[0] * 27.5 + 16 + 30}px`;
    this.element.style.minHeight = `${Math.min(lengths[0] * 22 + 46, 170)}px`;
    [this.subject, this.stale] = [subject, true];
    this.moved();
  }

  /** Zooms to a box; or, if `gently`, only scrolls it into sight. */
  reveal(box: Box, gently = false): void {
    if (!this.subject) return;
    const spans = [box[this.subject.plane.y], box[this.subject.plane.x]];
    const inSight = spans.every(
      ([start, stop], axis) =>
        this.camera.pixel(axis, start) >= -1 &&
        this.camera.pixel(axis, stop) <= this.camera.room[axis] + 1,
    );
    if (!gently) this.target = spans;
    else if (!inSight) this.camera.centre(spans);
    this.moved();
  }

  private zoom(factor: number, around?: number[]): void {
    const selected = this.selected();
    const middle = selected?.map(([start, stop], axis) =>
      clamp(this.camera.pixel(axis, (start + stop) / 2), 0, this.camera.room[axis]),
    );
    this.camera.zoom(factor, around ?? middle);
    this.moved();
  }

  private moved(): void {
    const { canvas, camera } = this;
    if (!this.subject || !canvas.clientWidth || canvas.clientHeight <= this.gutter[0]) return;
    camera.room = [
      canvas.clientHeight - this.gutter[0],
      Math.max(1, canvas.clientWidth - this.gutter[1]),
    ];
    if (this.target) camera.frame(this.target);
    this.target = null;
    camera.pan([0, 0]);
    this.paint();
    void this.app.attempt(this.load);
  }

  private readonly load = latest(async () => {
    const { app, subject, camera } = this;
    if (!subject) return;
    const fetch = async ([rows, columns]: Span[]) => {
      try {
        return await app.ask("tile", { ...requestFor(subject), rows, columns });
      } catch (error) {
        if (subject === this.subject && app.state.revision >= app.host.revision) throw error;
        return null; // the tensor was replaced while this was on its way
      }
    };
    if (this.stale || !this.whole) {
      const whole = await fetch(camera.wanted(true));
      if (!whole || subject !== this.subject) return;
      [this.whole, this.near, this.stale, this.shades] = [
        whole,
        null,
        false,
        new Shades(whole.data),
      ];
      this.canvas.classList.remove("gg-outdated");
      this.paint();
      this.onShades();
    }
    const wanted = camera.wanted();
    const covers = (tile: Tile | null) =>
      tile &&
      [tile.rows, tile.columns].every(
        ([start, stop, step], axis) =>
          step === wanted[axis][2] && start <= wanted[axis][0] && stop >= wanted[axis][1],
      );
    if (!app.host.live || covers(this.near)) return;
    const near = covers(this.whole) ? null : await fetch(wanted);
    if (subject === this.subject) this.near = near;
    this.paint();
  });

  private selected(): number[][] | null {
    const box = this.dragged ?? this.app.box;
    if (!box || !this.subject) return null;
    const { y, x, fixed } = this.subject.plane;
    const here = fixed.every(
      (at, axis) =>
        axis === y || axis === x || at === EVERY || (box[axis][0] <= at && at < box[axis][1]),
    );
    return here ? [box[y], box[x]] : null;
  }

  private paint(): void {
    const { subject, camera, gutter, shades, canvas } = this;
    if (!subject || !canvas.isConnected) return;
    const { palette } = this.app;
    const tiles = [this.whole, this.near].filter((tile) => tile !== null);
    paintHeatmap(canvas, {
      subject,
      camera,
      gutter,
      tiles,
      shades,
      palette,
      selected: this.selected(),
    });
    const finest = tiles.at(-1);
    const bin = finest ? `${finest.rows[2]}×${finest.columns[2]}` : "";
    Object.assign(canvas.dataset, { bin, rows: `${camera.seen(0)}`, columns: `${camera.seen(1)}` });
    if (!this.whole) {
      fill(this.legend, "Loading…");
      return;
    }
    const { data } = this.whole;
    const special = [Number.NaN, Infinity, -Infinity].filter((x) => data.includes(x));
    fill(
      this.legend,
      span(
        "gg-line",
        short(-shades.limit, 2),
        swatch(gradient(palette.signed), "gg-ramp"),
        short(shades.limit, 2),
      ),
      ...special.map((x) => span("gg-line", swatch(css(shades.of(x, palette))), short(x))),
      bin !== "1×1" &&
        h(
          "span",
          { title: "Each cell shows the most extreme element in it" },
          `extremes of ${bin}`,
        ),
    );
  }

  private boxOf(rows: number[], columns: number[]): Box {
    const { details, plane } = this.subject as Subject;
    return plane.fixed.map((at, axis) => {
      const [start, stop] =
        axis === plane.y
          ? rows
          : axis === plane.x
            ? columns
            : at === EVERY
              ? [0, details.shape[axis]]
              : [at, at + 1];
      return [start, stop];
    });
  }

  private pixelOf(event: MouseEvent): number[] {
    const { top, left } = this.canvas.getBoundingClientRect();
    return [event.clientY - top - this.gutter[0], event.clientX - left - this.gutter[1]];
  }

  /** The cell under the pointer: the elements in it, and the number that it shows. */
  private cellAt(event: MouseEvent): { box: Box; number: number } | null {
    const at = this.pixelOf(event).map((pixel, axis) => this.camera.element(axis, pixel));
    for (const tile of [this.near, this.whole]) {
      const spans = tile ? [tile.rows, tile.columns] : [];
      if (!tile || spans.some(([start, stop], axis) => at[axis] < start || at[axis] >= stop))
        continue;
      const cell = spans.map(([start, , step], axis) => Math.floor((at[axis] - start) / step));
      const [rows, columns] = spans.map(([start, stop, step], axis) => [
        start + cell[axis] * step,
        Math.min(stop, start + (cell[axis] + 1) * step),
      ]);
      return {
        box: this.boxOf(rows, columns),
        number: tile.data[cell[0] * cellsIn(tile.columns) + cell[1]],
      };
    }
    return null;
  }

  /** Selects the element whose number a cell shows. */
  private async pick(box: Box): Promise<void> {
    const { app, subject } = this;
    if (!subject) return;
    const pooled = app.host.live && box.some(([start, stop]) => stop > start + 1);
    const { index } = subject.details;
    if (pooled) this.onPick(box);
    const at = pooled
      ? (await app.ask("locate", { index, mode: subject.mode, target: "largest", box })).at
      : null;
    if (app.selection === index) this.choose(at ? point(at) : box);
  }

  /** The box that was last chosen here, and so needs no zooming to. */
  chosen = "";

  private choose(box: Box): void {
    this.chosen = `${box}`;
    this.app.choose(this.app.selection, box);
  }

  private listen(): void {
    const { canvas, camera, app } = this;
    let press: { start: number[]; last: number[]; selecting: boolean; moved: boolean } | null =
      null;
    canvas.addEventListener("mousedown", (event) => event.stopPropagation()); // or Shift selects cells of the notebook
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button) return;
      canvas.setPointerCapture(event.pointerId);
      press = {
        start: this.pixelOf(event),
        last: this.pixelOf(event),
        selecting: event.shiftKey,
        moved: false,
      };
    });
    canvas.addEventListener("pointermove", (event) => {
      const cell = this.cellAt(event);
      const shape = this.subject?.details.shape ?? [];
      fill(
        this.pointed,
        cell && `[${sliceText(cell.box, shape)}] `,
        cell &&
          h("b", {}, this.subject?.details.integer ? `${cell.number}` : short(cell.number, 5)),
      );
      if (!press) return;
      const [now, { start, last }] = [this.pixelOf(event), press];
      press.moved ||= Math.hypot(now[0] - start[0], now[1] - start[1]) > 4;
      if (!press.moved) return;
      press.last = now;
      if (press.selecting) {
        const [rows, columns] = [0, 1].map((axis) => [
          camera.element(axis, Math.min(start[axis], now[axis])),
          camera.element(axis, Math.max(start[axis], now[axis])) + 1,
        ]);
        this.dragged = this.boxOf(rows, columns);
      } else camera.pan([last[0] - now[0], last[1] - now[1]]);
      this.moved();
    });
    canvas.addEventListener("pointerup", (event) => {
      const [cell, dragged] = [this.cellAt(event), this.dragged];
      this.dragged = null;
      if (dragged) this.choose(dragged);
      else if (press && !press.moved && cell) void app.attempt(() => this.pick(cell.box));
      press = null;
    });
    canvas.addEventListener("pointerleave", () => fill(this.pointed));
    canvas.addEventListener("dblclick", (event) => this.zoom(6, this.pixelOf(event)));
    const onWheel = (event: WheelEvent) => {
      const unit = event.deltaMode ? 20 : 1;
      const by = [event.deltaY * unit, event.deltaX * unit];
      if (event.ctrlKey || event.metaKey)
        this.zoom(2 ** clamp(-by[0] / 60, -1, 1), this.pixelOf(event));
      else if (camera.level > 0 && camera.pan(event.shiftKey && !by[1] ? by.reverse() : by))
        this.moved();
      else return;
      event.preventDefault();
    };
    canvas.addEventListener("wheel", onWheel, { passive: false });
    canvas.addEventListener("keydown", (event) => {
      const factor = { "+": 3, "=": 3, "-": 1 / 3, f: 0 }[event.key];
      const page = { PageUp: -1, PageDown: 1 }[event.key];
      if (event.ctrlKey || event.metaKey) return;
      if (factor !== undefined) this.zoom(factor);
      else if (page) camera.pan([page * camera.room[0], 0]) && this.moved();
      else if (ARROWS[event.key]) {
        const from = this.selected();
        const to = [0, 1].map((axis) =>
          from
            ? clamp(from[axis][0] + ARROWS[event.key][axis], 0, camera.lengths[axis] - 1)
            : camera.seen(axis)[0],
        );
        const box = this.boxOf([to[0], to[0] + 1], [to[1], to[1] + 1]);
        this.choose(box);
        this.reveal(box, true);
      } else return;
      event.preventDefault();
    });
  }
}
