import { expect, test } from "vitest";
import { Colouring } from "../src/colouring";
import { along, CATEGORIES, css, ink, paletteOf, Shades } from "../src/palette";
import { structureOf } from "./graphs";

const LIGHT = paletteOf(false);

function coloured(name, numbers) {
  const colouring = new Colouring(name, structureOf(numbers.map((_, i) => ({ name: `t${i}` }))));
  colouring.add(0, Float64Array.from(numbers));
  return colouring;
}

const severities = (colouring) => [...colouring.numbers.keys()].map((i) => colouring.severity(i));
const labels = (colouring) => [...colouring.numbers].map((x) => colouring.label(x));
const near = (numbers) => numbers.map((x) => expect.closeTo(x));

test.each([
  ["MUL_MAT_ID", "matmul"],
  ["MUL", "arithmetic"],
  ["FLASH_ATTN_EXT", "attention"],
  ["RMS_NORM", "norm"],
  ["ROPE", "position"],
  ["SWIGLU", "activation"],
  ["RESHAPE", ""],
])("the family of %s is %j", (op, family) => {
  expect(labels(new Colouring("op", structureOf([{ name: "t", op }])))).toEqual([family]);
});

test("each backend has a colour, and a tensor on none has none", () => {
  const tensors = ["CUDA0", null, "CPU", "CUDA0"].map((backend, i) => ({ name: `${i}`, backend }));
  const colouring = new Colouring("backend", structureOf(tensors));
  const [first, second] = CATEGORIES;
  expect([0, 1, 2, 3].map((i) => colouring.colour(i, LIGHT))).toEqual([first, null, second, first]);
});

test("a narrow range is linear and a wide one logarithmic", () => {
  expect(severities(coloured("own", [1, 2, 5]))).toEqual([0, 0.25, 1]);
  expect(severities(coloured("error", [0, 1e-8, 1e-6, 1]))).toEqual(near([0, 0, 0.25, 1]));
  expect(severities(coloured("own", [-100, 0, 1, 100]))).toEqual(near([0, 0.5, 0.505, 1]));
});

test("numbers that come later widen the scale", () => {
  const colouring = coloured("own", [1, 2, Number.NaN]);
  expect(severities(colouring)).toEqual([0, 1, Number.NaN]);
  colouring.add(2, Float64Array.of(5));
  expect(severities(colouring)).toEqual([0, 0.25, 1]);
});

test("ordinary values are not alarming, and an overflow is past the scale", () => {
  const colouring = coloured("largest", [1, 10, Infinity]);
  expect(severities(colouring)).toEqual(near([0, 0.5, 2]));
  expect(colouring.colour(2, LIGHT)).toBe(LIGHT.above);
  expect(labels(colouring)).toEqual(["1", "10", "NaN/Inf"]);
});

test("less headroom is worse", () => {
  const colouring = coloured("headroom", [0, 2, 65504]);
  expect(severities(colouring)).toEqual(near([2, 1, 0]));
  expect(labels(colouring)).toEqual(["none", "×2", "×7e4"]);
});

test("one NaN among a million stands out", () => {
  expect(severities(coloured("nonfinite", [0, 1, 1e6]))).toEqual(near([0, 0.7, 1]));
});

test("the worse of two tensors is the earlier if they tie, and never one without a number", () => {
  const colouring = coloured("own", [1, 5, 5, Number.NaN]);
  expect([colouring.worse(0, 1), colouring.worse(1, 0), colouring.worse(2, 1)]).toEqual([1, 1, 1]);
  expect([colouring.worse(0, 3), colouring.worse(-1, 0), colouring.worse(-1, 3)]).toEqual([
    0, 0, -1,
  ]);
});

test("a ramp blends its stops, and ends at them", () => {
  const stops = [0, 100, 200].map((red) => [red, 0, 255 - red]);
  expect([-1, 0.25, 2].map((t) => css(along(stops, t)))).toEqual([
    "rgb(0 0 255)",
    "rgb(50 0 205)",
    "rgb(200 0 55)",
  ]);
});

test("text is dark on a light colour", () => {
  expect([ink([250, 240, 200]), ink([20, 60, 140])]).toEqual(["#15181e", "#ffffff"]);
});

test.each([false, true])("elements are shaded around zero (dark: %s)", (dark) => {
  const palette = paletteOf(dark);
  const shades = new Shades([0, 1, -8, Number.NaN, Infinity]);
  expect([-8, 0, 8, Number.NaN, Infinity, -Infinity].map((x) => shades.of(x, palette))).toEqual([
    palette.signed[0],
    palette.signed[3],
    palette.signed[6],
    palette.nan,
    palette.above,
    palette.below,
  ]);
  expect(new Shades([0, 0]).of(0, palette)).toEqual(palette.signed[3]);
});
