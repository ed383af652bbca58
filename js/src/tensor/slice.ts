/** Boxes of elements as NumPy indices, and back. */

import type { Box } from "../types";

/** The first of the four axes that NumPy's shape has. */
export function firstAxis(shape: number[]): number {
  const found = shape.findIndex((n) => n !== 1);
  return found < 0 ? 3 : found;
}

export const point = (at: number[]): Box => at.map((i) => [i, i + 1]);
export const isPoint = (box: Box) => box.every(([start, stop]) => stop === start + 1);

export function sliceText(box: Box, shape: number[]): string {
  const part = ([start, stop]: [number, number], axis: number) => {
    if (stop === start + 1) return `${start}`;
    return start === 0 && stop === shape[axis] ? ":" : `${start}:${stop}`;
  };
  return box.map(part).slice(firstAxis(shape)).join(", ");
}

export function parseSlice(text: string, shape: number[]): Box {
  const first = firstAxis(shape);
  const named = `(${shape.slice(first).join(", ")})`;
  const parts = text
    .replace(/^\s*\[|\]\s*$/g, "")
    .replace(/…|Ellipsis/g, "...")
    .split(",")
    .map((part) => part.trim());
  if (parts.at(-1) === "") parts.pop();
  const dots = parts.indexOf("...");
  if (dots >= 0) parts.splice(dots, 1, ...Array(Math.max(0, 5 - first - parts.length)).fill(":"));
  if (parts.length > 4 - first)
    throw new Error(`The shape is ${named}, so ${parts.length} indices are too many.`);
  return shape.map((length, axis): [number, number] => {
    const part = parts[axis - first] ?? ":";
    const match = /^(-?\d+)?\s*(:)?\s*(-?\d+)?$/.exec(part);
    if (!part || !match || (!match[2] && match[3]))
      throw new Error(`"${part}" is not an index or a range such as 2:10.`);
    const place = (digits: string) => Number(digits) + (Number(digits) < 0 ? length : 0);
    const start = match[2] ? Math.max(0, place(match[1] ?? "0")) : place(match[1]);
    const stop = match[2] ? Math.min(length, place(match[3] ?? `${length}`)) : start + 1;
    if (start < 0 || stop > length || start >= stop)
      throw new Error(`The shape is ${named}, so "${part}" selects nothing.`);
    return [start, stop];
  });
}
