/** Draws tiles, axes and the selection on the heatmap's canvas. */

import { context, themed } from "../dom";
import { short } from "../format";
import { css, ink, type Palette, type Shades } from "../palette";
import type { Tile } from "../types";
import { type Camera, cellsIn } from "./camera";
import { type Subject, tokenAt } from "./subject";

export interface Scene {
  subject: Subject;
  camera: Camera;
  /** The room for the axes' labels, above and to the left. */
  gutter: number[];
  /** The coarser first. */
  tiles: Tile[];
  shades: Shades;
  palette: Palette;
  /** The selected rows and columns. */
  selected: number[][] | null;
}

const MOST_RINGS = 40;
const images = new WeakMap<Tile, { shades: Shades; palette: Palette; image: HTMLCanvasElement }>();

function imageOf(tile: Tile, shades: Shades, palette: Palette): HTMLCanvasElement {
  const kept = images.get(tile);
  if (kept?.shades === shades && kept.palette === palette) return kept.image;
  const image = document.createElement("canvas");
  [image.width, image.height] = [cellsIn(tile.columns), cellsIn(tile.rows)];
  const pixels = new ImageData(image.width, image.height);
  pixels.data.fill(255);
  for (let i = 0; i < tile.data.length; i++)
    pixels.data.set(shades.of(tile.data[i], palette), 4 * i);
  image.getContext("2d")?.putImageData(pixels, 0, 0);
  images.set(tile, { shades, palette, image });
  return image;
}

export function paintHeatmap(canvas: HTMLCanvasElement, scene: Scene): void {
  const { camera, gutter, tiles, selected } = scene;
  const pen = context(canvas);
  pen.translate(gutter[1], gutter[0]);
  pen.font = `10.5px ${themed(canvas, "mono")}`;
  pen.textBaseline = "middle";
  pen.fillStyle = themed(canvas, "muted");
  axes(pen, scene);

  const [height, width] = [0, 1].map((axis) =>
    Math.min(camera.room[axis], camera.pixel(axis, camera.lengths[axis])),
  );
  pen.beginPath();
  pen.rect(0, 0, width, height);
  pen.clip();
  pen.imageSmoothingEnabled = false;
  for (const tile of tiles) cells(pen, scene, tile, tile === tiles.at(-1));
  pen.strokeStyle = themed(canvas, "line");
  pen.strokeRect(0.5, 0.5, width - 1, height - 1);

  if (selected) {
    const [[top, bottom], [left, right]] = selected.map((span, axis) =>
      span.map((at) => camera.pixel(axis, at)),
    );
    const [padY, padX] = [bottom - top, right - left].map((size) => Math.max(0, (8 - size) / 2));
    for (const [colour, thickness] of [
      [themed(canvas, "panel"), 4],
      [themed(canvas, "text"), 2],
    ] as const) {
      [pen.strokeStyle, pen.lineWidth] = [colour, thickness];
      pen.strokeRect(left - padX, top - padY, right - left + 2 * padX, bottom - top + 2 * padY);
    }
  }
  pen.fillStyle = themed(canvas, "text");
  pen.globalAlpha = 0.45;
  for (const axis of [0, 1]) {
    const share = camera.room[axis] / camera.cell(axis) / camera.lengths[axis];
    if (share > 0.999) continue;
    const size = Math.max(14, share * camera.room[axis]);
    const at =
      (camera.origin[axis] / (camera.lengths[axis] * (1 - share))) * (camera.room[axis] - size);
    if (axis) pen.fillRect(at, height - 4, size, 3);
    else pen.fillRect(width - 4, at, 3, size);
  }
}

function cells(pen: CanvasRenderingContext2D, scene: Scene, tile: Tile, finest: boolean): void {
  const { camera, shades, palette } = scene;
  const spans = [tile.rows, tile.columns];
  const [[top, bottom], [left, right]] = spans.map((span, axis) => {
    const [first, last] = camera.seen(axis).map((at) => (at - span[0]) / span[2]);
    return [Math.max(0, Math.floor(first)), Math.min(cellsIn(span), Math.ceil(last))];
  });
  if (top >= bottom || left >= right) return;
  const at = (axis: number, cell: number) =>
    camera.pixel(axis, spans[axis][0] + cell * spans[axis][2]);
  const [tall, wide] = spans.map((span, axis) => camera.cell(axis) * span[2]);
  const [rows, columns] = [bottom - top, right - left];
  pen.drawImage(
    imageOf(tile, shades, palette),
    left,
    top,
    columns,
    rows,
    at(1, left),
    at(0, top),
    columns * wide,
    rows * tall,
  );
  if (!finest) return;

  const readable = tall >= 13 && wide >= 52 && tile.rows[2] === 1 && tile.columns[2] === 1;
  const across = cellsIn(tile.columns);
  const odd: number[][] = [];
  pen.textAlign = "center";
  for (let row = top; row < bottom; row++) {
    for (let column = left; column < right; column++) {
      const x = tile.data[row * across + column];
      if (readable) {
        pen.fillStyle = ink(shades.of(x, palette));
        const text = scene.subject.details.integer ? `${x}` : short(x, wide < 64 ? 3 : 4);
        pen.fillText(text, at(1, column + 0.5), at(0, row + 0.5) + 0.5, wide - 4);
      } else if (!Number.isFinite(x) && odd.length <= MOST_RINGS)
        odd.push([at(1, column + 0.5), at(0, row + 0.5), x]);
    }
  }
  // A few non-finite cells would be a few pixels, so they are ringed.
  if (odd.length > MOST_RINGS || Math.min(tall, wide) > 8) return;
  for (const [x, y, value] of odd) {
    pen.beginPath();
    pen.arc(x, y, 6, 0, 2 * Math.PI);
    [pen.strokeStyle, pen.lineWidth] = [css(palette.signed[3]), 4];
    pen.stroke();
    [pen.strokeStyle, pen.lineWidth] = [css(shades.of(value, palette)), 2];
    pen.stroke();
  }
  pen.lineWidth = 1;
}

function axes(pen: CanvasRenderingContext2D, { camera, subject, gutter }: Scene): void {
  for (const [axis, own] of [subject.plane.y, subject.plane.x].entries()) {
    const least =
      (axis ? 52 : tokenAt(subject, own, 0) === null && camera.cell(0) < 13 ? 28 : 13) /
      camera.cell(axis);
    const power = 10 ** Math.max(0, Math.floor(Math.log10(least)));
    const step = power * ([1, 2, 5].find((n) => n * power >= least) ?? 10);
    const [first, last] = camera.seen(axis);
    for (let index = Math.ceil(first / step) * step; index < last; index += step) {
      const at = camera.pixel(axis, index + 0.5);
      const text = tokenAt(subject, own, index)?.slice(0, axis ? 8 : 11) ?? `${index}`;
      if (at < 0 || at > camera.room[axis] - (axis ? text.length * 3 : 4)) continue;
      pen.textAlign = axis ? "center" : "right";
      if (axis) pen.fillText(text, at, -8);
      else pen.fillText(text, -5, at, gutter[1] - 6);
    }
  }
}
