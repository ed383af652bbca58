import type { Group, Kind, Wire } from "./types";

/** Reads a number as Python or JSON spells it. */
export const parse = (x: Wire): number =>
  typeof x === "number" ? x : Number(x.replace(/^(-?)inf$/, "$1Infinity"));

export function short(wire: Wire, digits = 4): string {
  const x = parse(wire);
  if (Number.isNaN(x)) return "NaN";
  if (!Number.isFinite(x)) return x > 0 ? "Inf" : "-Inf";
  const size = Math.abs(x);
  if (x === 0 || (Number.isInteger(x) && size < 1e6)) return `${x}`;
  if (size >= 1e6 || size < (digits > 4 ? 1e-4 : 1e-3))
    return x.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  return size >= 10 ** digits ? x.toFixed(0) : `${Number(x.toPrecision(digits))}`;
}

export const count = (n: number) => n.toLocaleString("en-US");
export const plural = (n: number, noun: string) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
export const clamp = (x: number, low: number, high: number) => Math.max(low, Math.min(x, high));

export function duration(seconds: number): string {
  if (seconds < 1e-3) return `${short(seconds * 1e6, 2)} µs`;
  return seconds < 1 ? `${short(seconds * 1e3, 2)} ms` : `${short(seconds, 2)} s`;
}

export const opLabel = (kind: Kind) => (kind.op === "NONE" ? kind.role : kind.op);
export const typeLabel = (kind: Kind) => `${kind.type} ${kind.ne.join("×")}`;

export const groupLabel = ({ noun, first, last, title }: Group) =>
  title || (first === last ? `${noun} ${first}` : `${noun}s ${first}–${last}`);

/** Makes a token's spaces visible. */
export const tokenLabel = (text: string) => text.replaceAll(" ", "␣");
