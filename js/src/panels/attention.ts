/** One head's map of queries by keys, beside small maps of all heads. */

import type { App } from "../app";
import { button, div, fill, h, context as penOf, span, themed } from "../dom";
import { clamp, count, plural } from "../format";
import { along, gradient, ink, type Palette, type Rgb } from "../palette";
import { areSeveral, arrows, layerChips, note, percent, siteTools, tokenCell } from "./parts";
import type { Context, Maps, Token } from "./types";

/** In pixels, for rows and for columns: the room for labels, and the largest cell. */
const GUTTER = [76, 108];
const CELL = [56, 68];
const LABEL = 14;
/** The last key's label slants to the right of the map. */
const OVERHANG = 24;

/** Most probabilities are small, so the colour follows their square root. */
const shade = (share: number, palette: Palette): Rgb =>
  Number.isNaN(share) ? palette.nan : along(palette.heat, Math.sqrt(share));

export class AttentionPanel {
  private readonly stage = div("gg-stage");
  private readonly pointed = h("div", { class: "gg-line gg-grow", role: "status" });
  private readonly ramp = span("gg-ramp");
  private smalls: HTMLCanvasElement[] = [];
  private maps: Maps | null = null;
  private window: number[][] | null = null;
  private refresh = () => {};

  constructor(private readonly app: App) {
    app.onResize(this.stage, () => this.paint());
    app.on(["theme"], () => this.paint());
  }

  async draw(context: Context): Promise<HTMLElement> {
    const { app } = this;
    let maps = await app.ask("attention", { window: this.window });
    if (this.window && `${maps.lengths}` !== `${this.maps?.lengths}`) {
      this.window = null;
      maps = await app.ask("attention");
    }
    this.maps = maps;
    this.refresh = () => context.choose({});
    const [heads, rows, columns] = maps.small;
    this.smalls = Array.from({ length: heads }, () =>
      h("canvas", { width: columns, height: rows }),
    );
    const buttons = this.smalls.map((canvas, head) => {
      canvas.style.aspectRatio = `${clamp(columns / rows, 1, 4)}`;
      return button(div("", canvas, `${head}`), () => context.choose({ head }), {
        class: "gg-small-map",
        "aria-label": `Head ${head}`,
        "aria-pressed": `${head === maps.head}`,
        tabindex: head === maps.head ? 0 : -1,
      });
    });
    const [queries, keys] = maps.lengths;
    const size = `${count(queries)} ${queries === 1 ? "query" : "queries"} on ${plural(keys, "key")}`;
    const pooled = maps.spans.some(([, , step]) => step > 1);
    this.stage.style.maxWidth = `${GUTTER[1] + maps.keys.length * CELL[1] + OVERHANG}px`;
    requestAnimationFrame(() => this.paint());
    fill(this.pointed);
    return div(
      "gg-sheet",
      layerChips(context),
      div(
        "gg-caption",
        h("b", {}, `Layer ${context.offer.layer}, head ${maps.head} of ${heads}`),
        span("gg-muted gg-grow", size),
        !!this.window &&
          button("Whole map", () => this.zoom(null), { class: "gg-button gg-outlined" }),
        ...siteTools(app, context),
      ),
      ...maps.notes.map(note),
      div(
        "gg-maps",
        this.stage,
        h("div", { class: "gg-small-maps", onkeydown: arrows(buttons) }, ...buttons),
      ),
      div(
        "gg-caption",
        this.pointed,
        pooled && span("gg-muted", `largest of ${maps.spans.map((own) => own[2]).join("×")}`),
        span("gg-line gg-muted", "0", this.ramp, "100%"),
      ),
    );
  }

  private zoom(window: number[][] | null): void {
    this.window = window;
    this.refresh();
  }

  private paint(): void {
    const { maps, stage, app } = this;
    if (!maps || !stage.clientWidth) return;
    const { queries, keys, data } = maps;
    const lengths = [queries.length, keys.length];
    const room = [stage.clientHeight - GUTTER[0], stage.clientWidth - GUTTER[1] - OVERHANG];
    const cell = lengths.map((n, axis) => clamp(room[axis] / n, 0.5, CELL[axis]));
    const zoomable = cell.some((size, axis) => size < LABEL || maps.spans[axis][2] > 1);
    const canvas = h("canvas", { role: "img", "aria-label": "Attention map" });
    const [height, width] = cell.map((size, axis) => `${size * lengths[axis]}px`);
    const [top, left] = GUTTER.map((size) => `${size}px`);
    Object.assign(canvas.style, { top, left, height, width, cursor: zoomable ? "zoom-in" : "" });
    const several = areSeveral([...queries, ...keys]);
    const labels = (tokens: Token[], axis: number) =>
      tokens.flatMap((token, i) => {
        if (i % Math.ceil(LABEL / cell[axis])) return [];
        const label = div(axis ? "gg-key" : "gg-query", tokenCell(token, several));
        label.style[axis ? "left" : "top"] = `${GUTTER[axis] + (i + 0.5) * cell[axis]}px`;
        return [label];
      });
    const corner = div("gg-corner gg-muted", span("", "keys →"), span("", "queries ↓"));
    fill(stage, canvas, corner, ...labels(queries, 0), ...labels(keys, 1));
    paintMap(canvas, data, lengths, cell, app.palette);
    this.ramp.style.background = gradient([0, 1, 2, 3, 4, 5].map((i) => shade(i / 5, app.palette)));
    const each = maps.small[1] * maps.small[2];
    this.smalls.forEach((small, head) => {
      const start = lengths[0] * lengths[1] + head * each;
      paintPixels(small, data.subarray(start, start + each), app.palette);
    });

    const under = ({ offsetY, offsetX }: MouseEvent) =>
      [offsetY, offsetX].map((at, axis) =>
        clamp(Math.floor(at / cell[axis]), 0, lengths[axis] - 1),
      );
    canvas.onpointermove = (event) => {
      const [row, column] = under(event);
      const share = h("b", {}, percent(data[row * lengths[1] + column]));
      const [query, key] = [queries[row], keys[column]].map((token) => tokenCell(token, several));
      fill(this.pointed, query, "takes", share, "from", key);
    };
    canvas.onpointerleave = () => fill(this.pointed);
    canvas.onclick = (event) => {
      // A click zooms to as many tokens as have room for their labels.
      const fit = room.map((size) => Math.max(1, Math.floor(size / LABEL)));
      const around = (at: number, axis: number) => {
        const [start, , step] = maps.spans[axis];
        const last = Math.max(0, maps.lengths[axis] - fit[axis]);
        const first = clamp(start + at * step - (fit[axis] >> 1), 0, last);
        return [first, first + fit[axis]];
      };
      if (zoomable) this.zoom(under(event).map(around));
    };
  }
}

/** One pixel for each number. What the mask hides stays clear. */
function paintPixels(canvas: HTMLCanvasElement, data: Float32Array, palette: Palette): void {
  if (!canvas.width || !canvas.height) return;
  const pixels = new ImageData(canvas.width, canvas.height);
  for (let i = 0; i < canvas.width * canvas.height; i++)
    if (data[i] !== 0) pixels.data.set([...shade(data[i], palette), 255], 4 * i);
  canvas.getContext("2d")?.putImageData(pixels, 0, 0);
}

function paintMap(
  canvas: HTMLCanvasElement,
  data: Float32Array,
  [rows, columns]: number[],
  [tall, wide]: number[],
  palette: Palette,
): void {
  if (!rows || !columns) return;
  const image = h("canvas", { width: columns, height: rows });
  paintPixels(image, data, palette);
  const pen = penOf(canvas);
  pen.imageSmoothingEnabled = false;
  pen.drawImage(image, 0, 0, columns * wide, rows * tall);
  if (tall < LABEL || wide < 2.5 * LABEL) return;
  Object.assign(pen, { textAlign: "center", textBaseline: "middle" });
  pen.font = `10.5px ${themed(canvas, "mono")}`;
  data.subarray(0, rows * columns).forEach((share, i) => {
    if (share === 0) return;
    pen.fillStyle = ink(shade(share, palette));
    pen.fillText(
      percent(share),
      ((i % columns) + 0.5) * wide,
      (Math.floor(i / columns) + 0.5) * tall,
    );
  });
}
