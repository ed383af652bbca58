import { expect, test } from "vitest";
import { fromCorners, withGaps } from "../src/tensor/grid";
import { isPoint, parseSlice, point, sliceText } from "../src/tensor/slice";
import { elementAt, tokenAt } from "../src/tensor/subject";
import { planeFor } from "../src/tensor/values";
import { EVERY } from "../src/types";

const SHAPE = [1, 4, 6, 10];
const spans = (box) => box.map((span) => span.join(":")).join(" ");

// What NumPy selects in an array of shape (4, 6, 10).
test.each([
  ["2", "0:1 2:3 0:6 0:10"],
  ["[1, 2:4, -1]", "0:1 1:2 2:4 9:10"],
  [":, :2, -3:", "0:1 0:4 0:2 7:10"],
  ["..., 3", "0:1 0:4 0:6 3:4"],
  ["1, ..., 3", "0:1 1:2 0:6 3:4"],
  ["1, 2, ..., 3", "0:1 1:2 2:3 3:4"],
  ["-99:99, 1:-1,", "0:1 0:4 1:5 0:10"],
])("the slice %s", (text, expected) => {
  const box = parseSlice(text, SHAPE);
  expect(spans(box)).toBe(expected);
  expect(parseSlice(sliceText(box, SHAPE), SHAPE)).toEqual(box);
});

test.each([
  ["0, 0, 0, 0", "(4, 6, 10), so 4 indices are too many"],
  ["4", '"4" selects nothing'],
  ["-5", '"-5" selects nothing'],
  ["3:1", '"3:1" selects nothing'],
  ["::2", '"::2" is not an index'],
  ["1 2", '"1 2" is not an index'],
  ["1,,2", '"" is not an index'],
])("the slice %s is refused", (text, message) => {
  expect(() => parseSlice(text, SHAPE)).toThrow(message);
});

test("a slice's text leaves out the leading axes of one element", () => {
  expect(sliceText(parseSlice("1, 0:6, 2:5", SHAPE), SHAPE)).toBe("1, :, 2:5");
  expect(sliceText(point([0, 0, 0, 0]), [1, 1, 1, 1])).toBe("0");
});

test("a point has one element on every axis", () => {
  expect(isPoint(parseSlice("1, 2, 3", SHAPE))).toBe(true);
  expect(isPoint(parseSlice("1, 2, 3:5", SHAPE))).toBe(false);
});

test.each([
  ["3, 2, 1", { y: 2, x: 3, fixed: [0, 3, 0, 0] }],
  [":, 2, 1", { y: 1, x: 3, fixed: [0, 0, 2, 0] }],
  [":, :, 7", { y: 1, x: 2, fixed: [0, 0, 0, 7] }],
  ["1:3, :, :", { y: 2, x: 3, fixed: [0, 1, 0, 0] }],
])("the plane turns to show %s", (text, plane) => {
  expect(planeFor(parseSlice(text, SHAPE), { y: 2, x: 3, fixed: [0, 0, 0, 0] })).toEqual(plane);
});

test("an element of a plane is at index 0 of a pooled axis", () => {
  expect(elementAt({ y: 3, x: 1, fixed: [EVERY, 0, 5, 0] }, 7, 2)).toEqual([0, 2, 5, 7]);
});

test("tokens label only their own axis, and only if there is one for each index", () => {
  const details = { tokenAxis: 2, shape: [1, 1, 2, 2] };
  const subject = { details, tokens: ["The", " cat"] };
  expect([tokenAt(subject, 2, 1), tokenAt(subject, 3, 1)]).toEqual(["␣cat", null]);
  expect(tokenAt({ details, tokens: ["The", " cat", " sat"] }, 2, 1)).toBeNull();
});

test("an ellipsis stands for each run of indices that is not shown", () => {
  expect(withGaps([1, 2, 7], 10)).toEqual([[0, 1], 1, 2, [3, 7], 7, [8, 10]]);
  expect(withGaps([0, 1], 2)).toEqual([0, 1]);
});

test("a log's corners are read in any plane, and nowhere between them", () => {
  const corners = { indices: [[0], [0, 9], [0, 5], [0, 7]], values: [..."abcdefgh"] };
  const at = (plane) => fromCorners({ details: { corners }, plane }).values.join("");
  expect(at({ y: 2, x: 3, fixed: [0, 9, 0, 0] })).toBe("efgh");
  expect(at({ y: 3, x: 1, fixed: [0, 0, 5, 0] })).toBe("cgdh");
  expect(() => at({ y: 2, x: 3, fixed: [0, 4, 0, 0] })).toThrow("not known here");
});
