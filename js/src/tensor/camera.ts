/** Which part of a plane is in sight. Each pair is the vertical axis, then the horizontal one. */

import { clamp } from "../format";
import type { Span } from "../types";

/** The size in pixels of a cell that holds a number. */
const ROOMY = [22, 68];
/** Cells in one tile: as f32, these stay under the kernel's limit on a reply. */
const MOST_CELLS = 56000;

export class Camera {
  lengths = [1, 1];
  room = [1, 1];
  /** The element, with its fraction, at the top left corner. */
  origin = [0, 0];
  /** From 0, where the whole plane fits, to 1, where the numbers can be read. */
  level = 0;

  private fitted(axis: number): number {
    return Math.min(this.room[axis] / this.lengths[axis], ROOMY[axis] * 1.25);
  }

  /** How many times a cell grows between the two ends of the zoom, as a logarithm. */
  private growth(axis: number): number {
    return Math.max(0, Math.log(ROOMY[axis] / this.fitted(axis)));
  }

  cell(axis: number): number {
    return this.fitted(axis) * Math.exp(this.growth(axis) * this.level);
  }

  pixel(axis: number, element: number): number {
    return (element - this.origin[axis]) * this.cell(axis);
  }

  element(axis: number, pixel: number): number {
    return clamp(
      Math.floor(this.origin[axis] + pixel / this.cell(axis)),
      0,
      this.lengths[axis] - 1,
    );
  }

  /** The first element in sight, and the one after the last. */
  seen(axis: number): [number, number] {
    const end = Math.ceil(this.origin[axis] + this.room[axis] / this.cell(axis) - 1e-6);
    return [Math.floor(this.origin[axis]), Math.min(end, this.lengths[axis])];
  }

  /** Moves by pixels; false if that changed nothing. */
  pan(by: number[]): boolean {
    const before = `${this.origin}`;
    this.origin = this.origin.map((at, axis) => {
      const cell = this.cell(axis);
      return clamp(
        at + by[axis] / cell,
        0,
        Math.max(0, this.lengths[axis] - this.room[axis] / cell - 1e-9),
      );
    });
    return before !== `${this.origin}`;
  }

  /** Zooms by a factor, keeping the element at the pixel `around` where it is. */
  zoom(factor: number, around = this.room.map((size) => size / 2)): void {
    const anchor = around.map((pixel, axis) => this.origin[axis] + pixel / this.cell(axis));
    this.level = clamp(
      this.level + Math.log(factor) / Math.max(this.growth(0), this.growth(1), 1e-9),
      0,
      1,
    );
    this.origin = anchor.map((at, axis) => at - around[axis] / this.cell(axis));
    this.pan([0, 0]);
  }

  /** Comes as close as it can with a start and a stop on each axis still in sight. */
  frame(spans: number[][]): void {
    const levels = spans.map(([start, stop], axis) =>
      this.growth(axis)
        ? Math.log(this.room[axis] / (stop - start) / this.fitted(axis)) / this.growth(axis)
        : 1,
    );
    this.level = clamp(Math.min(...levels), 0, 1);
    this.centre(spans);
  }

  centre(spans: number[][]): void {
    this.origin = spans.map(
      ([start, stop], axis) => (start + stop - this.room[axis] / this.cell(axis)) / 2,
    );
    this.pan([0, 0]);
  }

  /** The rows and columns to ask for: those in sight, in bins of about two pixels. */
  wanted(whole = false): Span[] {
    for (let pixels = 1.5; ; pixels *= 1.3) {
      const spans = [0, 1].map((axis): Span => {
        const step =
          2 **
          Math.max(0, Math.ceil(Math.log2(pixels / (whole ? this.fitted(axis) : this.cell(axis)))));
        const [start, stop] = whole ? [0, this.lengths[axis]] : this.seen(axis);
        return [
          Math.floor(start / step) * step,
          Math.min(Math.ceil(stop / step) * step, this.lengths[axis]),
          step,
        ];
      });
      if (cellsIn(spans[0]) * cellsIn(spans[1]) <= MOST_CELLS) return spans;
    }
  }
}

export const cellsIn = ([start, stop, step]: Span) => Math.ceil((stop - start) / step);
