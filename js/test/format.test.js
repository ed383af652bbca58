import { expect, test } from "vitest";
import { duration, groupLabel, opLabel, parse, plural, short, typeLabel } from "../src/format";

test.each([
  ["inf", Infinity],
  ["-inf", -Infinity],
  ["-Infinity", -Infinity],
  ["nan", Number.NaN],
  ["1e-05", 0.00001],
  [2.5, 2.5],
])("%s is read as %d", (wire, number) => {
  expect(parse(wire)).toBe(number);
});

test.each([
  [0, "0"],
  [999999, "999999"],
  [1e6, "1e6"],
  [1.5e10, "1.5e10"],
  [-1234567, "-1.235e6"],
  [12345.6, "12346"],
  [1.23456, "1.235"],
  [0.001, "0.001"],
  [0.00099, "9.9e-4"],
  [1e-30, "1e-30"],
  ["NaN", "NaN"],
  ["inf", "Inf"],
  ["-Infinity", "-Inf"],
])("%s is shortened to %s", (wire, text) => {
  expect(short(wire)).toBe(text);
});

test("more digits keep smaller numbers plain", () => {
  expect([short(0.00012345678, 5), short(0.00012345678, 2)]).toEqual(["0.00012346", "1.2e-4"]);
});

test("a duration takes the unit that suits it", () => {
  expect([42e-6, 0.00123, 0.25, 3.21].map(duration)).toEqual([
    "42 µs",
    "1.2 ms",
    "250 ms",
    "3.2 s",
  ]);
});

test("only one is singular", () => {
  expect([0, 1, 1200].map((n) => plural(n, "node"))).toEqual(["0 nodes", "1 node", "1,200 nodes"]);
});

test("a leaf is labelled by its role and a node by its op", () => {
  expect(opLabel({ op: "NONE", role: "weight" })).toBe("weight");
  expect(opLabel({ op: "ROPE", role: "node" })).toBe("ROPE");
  expect(typeLabel({ type: "q8_0", ne: [576, 5] })).toBe("q8_0 576×5");
});

test("a group is one layer or a range", () => {
  expect(groupLabel({ noun: "layer", first: 3, last: 3 })).toBe("layer 3");
  expect(groupLabel({ noun: "layer", first: 0, last: 29 })).toBe("layers 0–29");
});
