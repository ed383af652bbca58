/** A number or a category for each tensor, and the colour that stands for it. */

import { clamp, count, duration, short } from "./format";
import { along, CATEGORIES, type Palette, type Rgb } from "./palette";
import type { Kind, Structure } from "./types";

export const TITLES: Record<string, string> = {
  op: "Kind of op",
  largest: "Largest value",
  headroom: "f16 headroom",
  nonfinite: "Non-finite count",
  error: "Error (NMSE)",
  time: "Time",
  backend: "Backend",
  own: "Your numbers",
};

const FAMILIES: [string, RegExp][] = [
  ["matmul", /^(MUL_MAT|OUT_PROD|CONV|IM2COL)/],
  ["attention", /ATTN|SOFT_MAX|SSM|RWKV|DELTA/],
  ["norm", /NORM/],
  ["position", /ROPE/],
  ["arithmetic", /^(ADD|SUB|MUL|DIV|SCALE|SUM|MEAN|SQR|NEG|ACC|CUMSUM)/],
  ["activation", /LU|TANH|SIGMOID|EXP|LOG|SOFTPLUS|SWISH/],
];

function family(kind: Kind): string {
  if (kind.op === "NONE") return "other";
  return FAMILIES.find(([, pattern]) => pattern.test(kind.op))?.[0] ?? "other";
}

export class Colouring {
  /** NaN where a tensor has no number. For categories, their places in `categories`. */
  readonly numbers: Float64Array;
  readonly categories: string[] | null = null;
  low = 0;
  high = 0;
  private logarithmic = false;

  constructor(
    readonly name: string,
    structure: Structure,
  ) {
    this.numbers = new Float64Array(structure.names.length).fill(Number.NaN);
    if (name !== "op" && name !== "backend") return;
    const labels = structure.kinds.map((kind) => (name === "op" ? family(kind) : kind.backend));
    const all = name === "op" ? FAMILIES.map(([label]) => label) : labels;
    this.categories = [...new Set(all)].filter((label) => label !== null);
    const places = labels.map((label) => this.categories?.indexOf(label ?? "") ?? -1);
    structure.kind.forEach((kind, index) => {
      if (places[kind] >= 0) this.numbers[index] = places[kind];
    });
  }

  add(start: number, numbers: Float64Array): void {
    this.numbers.set(numbers, start);
    let [low, high, least] = [Infinity, -Infinity, Infinity];
    for (const x of this.numbers) {
      if (!Number.isFinite(x)) continue;
      [low, high] = [Math.min(low, x), Math.max(high, x)];
      if (x > 0) least = Math.min(least, x);
    }
    // These two warn of overflow, so ordinary values should not get the most alarming colour.
    if (this.name === "largest") [high, least] = [Math.max(high, 100), clamp(least, 0.1, 1)];
    // And f32's own rounding is no cause for alarm, even where it is the largest error.
    if (this.name === "error" && high > 0) high = Math.max(high, 1e-9);
    if (this.name === "headroom")
      [least, high] = [Math.min(least, 655), clamp(high, 65504, 655040)];
    this.logarithmic = low >= 0 && high > 30 * least;
    [this.low, this.high] = [this.logarithmic ? Math.max(least, high / 1e16) : low, high];
    if (this.name === "nonfinite" || (this.name === "error" && !this.logarithmic)) this.low = 0;
    if (this.name === "nonfinite") this.logarithmic = false;
  }

  /** From 0 for the least worrying number to 1 for the most; 2 for an overflow, NaN for none. */
  severity(index: number): number {
    const x = this.numbers[index];
    if (Number.isNaN(x) || this.categories) return Number.NaN;
    if (x === Infinity || (this.name === "headroom" && x === 0)) return 2;
    if (this.name === "nonfinite") return x && 0.7 + (0.3 * x) / this.high;
    const scale = (v: number) => (this.logarithmic ? Math.log(v) : v);
    const t = (scale(x) - scale(this.low)) / (scale(this.high) - scale(this.low));
    const within = Math.max(0, Math.min(t || 0, 1));
    return this.name === "headroom" ? 1 - within : within;
  }

  /** The worse of two tensors, and the earlier of two that are as bad; -1 stands for none. */
  worse(a: number, b: number): number {
    const second = b < 0 ? Number.NaN : this.severity(b);
    if (Number.isNaN(second)) return a;
    if (a < 0) return b;
    const first = this.severity(a);
    return second > first || (second === first && b < a) ? b : a;
  }

  colour(index: number, palette: Palette): Rgb | null {
    const x = this.numbers[index];
    if (Number.isNaN(x)) return null;
    if (this.categories) return CATEGORIES[x % CATEGORIES.length];
    const severity = this.severity(index);
    return severity > 1 ? palette.above : along(palette.heat, severity);
  }

  label(x: number): string {
    if (Number.isNaN(x)) return "";
    if (this.categories) return this.categories[x];
    if (this.name === "time") return duration(x);
    if (this.name === "nonfinite") return count(x);
    if (this.name === "headroom")
      return x ? `×${x < 1e4 ? short(x, 2) : x.toExponential(0).replace("+", "")}` : "none";
    return this.name === "largest" && x === Infinity
      ? "NaN/Inf"
      : short(x, this.name === "error" ? 2 : 3);
  }
}
