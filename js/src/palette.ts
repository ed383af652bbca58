/**
 * Every ramp changes steadily in lightness, and the diverging one runs from blue to orange, so
 * none depends on telling red from green.
 */

export type Rgb = [number, number, number];

const rgb = (hex: string) => [1, 3, 5].map((i) => Number.parseInt(hex.slice(i, i + 2), 16)) as Rgb;
const ramp = (stops: string) => stops.split(" ").map(rgb);

const THEMES = {
  light: {
    heat: ramp("#e6edf7 #f6e3a8 #f7b262 #e8703f #b5304f"),
    signed: ramp("#173f8a #3f7fc9 #a5c8e8 #f8f8f6 #f9c690 #e57a2e #9c2f0c"),
    nan: rgb("#101014"),
    above: rgb("#c218b8"),
    below: rgb("#aeb4bf"),
  },
  dark: {
    heat: ramp("#2b3550 #59408a #ac457f #ee7c4a #fbd96f"),
    signed: ramp("#b3dcff #4f9be8 #28518a #1c1f26 #7f431c #e8842f #ffdca0"),
    nan: rgb("#ffffff"),
    above: rgb("#f45ce6"),
    below: rgb("#565d6b"),
  },
};
export type Palette = (typeof THEMES)["light"];
export const paletteOf = (dark: boolean): Palette => (dark ? THEMES.dark : THEMES.light);

/** Okabe and Ito's colours, for categories. */
export const CATEGORIES = ramp("#0072b2 #e69f00 #009e73 #cc79a7 #56b4e9 #d55e00 #d9c927 #8a93a3");

export function along(stops: Rgb[], t: number): Rgb {
  const at = Math.max(0, Math.min(t, 1)) * (stops.length - 1);
  const i = Math.min(Math.floor(at), stops.length - 2);
  const [a, b, f] = [stops[i], stops[i + 1], at - i];
  return [a[0] + (b[0] - a[0]) * f, a[1] + (b[1] - a[1]) * f, a[2] + (b[2] - a[2]) * f];
}

export const css = (colour: Rgb) => `rgb(${colour.map(Math.round).join(" ")})`;
export const gradient = (stops: Rgb[]) => `linear-gradient(90deg, ${stops.map(css).join(", ")})`;

/** A text colour that can be read on `colour`. */
export const ink = ([r, g, b]: Rgb) =>
  0.3 * r + 0.59 * g + 0.11 * b > 135 ? "#15181e" : "#ffffff";

/** Colours for a tensor's elements: linear near zero and logarithmic beyond the typical size. */
export class Shades {
  readonly limit: number;
  private readonly knee: number;

  constructor(sample: Iterable<number>) {
    const sizes = Float64Array.from(sample, Math.abs)
      .filter((x) => x > 0 && x < Infinity)
      .sort();
    this.limit = sizes.at(-1) ?? 1;
    this.knee = Math.max(3 * (sizes[sizes.length >> 1] ?? 1), this.limit / 1e4);
  }

  of(x: number, palette: Palette): Rgb {
    if (Number.isNaN(x)) return palette.nan;
    if (!Number.isFinite(x)) return x > 0 ? palette.above : palette.below;
    const t = Math.asinh(x / this.knee) / Math.asinh(this.limit / this.knee);
    return along(palette.signed, 0.5 + (t || 0) / 2);
  }
}
