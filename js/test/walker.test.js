import { expect, test } from "vitest";
import { Walker } from "../src/graph/walker";
import { deadEnds } from "./drawing";
import { appOf, model, structureOf } from "./graphs";

const KEYS = {
  "↑": (walker) => walker.follow("sources"),
  "↓": (walker) => walker.follow("consumers"),
  "←": (walker) => walker.sideways(-1),
  "→": (walker) => walker.sideways(1),
};

/** The name that is selected after each key. */
function walk(app, keys) {
  const walker = new Walker(app);
  return [...keys].map((key) => {
    KEYS[key](walker);
    return app.structure.names[app.selection];
  });
}

test("going up starts at the result, and prefers a node to a weight", async () => {
  expect(walk(await appOf(model(1)), "↑↑↑↑↑↑↑").join(" ")).toBe(
    "logits out-0 view-0 mul-0 embd tokens tokens",
  );
});

test("hidden views are stepped over", async () => {
  const app = await appOf(model(1));
  app.hidden.view = true;
  expect(walk(app, "↓↓↓↓").join(" ")).toBe("embd mul-0 out-0 logits");
});

test("going sideways circles through the other choices of the last move", async () => {
  const app = await appOf(model(3));
  app.select(app.structure.names.indexOf("mask"));
  expect(walk(app, "↓→→→←").join(" ")).toBe("out-0 out-1 out-2 out-0 out-2");
});

test("a model file's tensors are walked as a list", async () => {
  const app = await appOf(structureOf([{ name: "a" }, { name: "b" }]));
  expect(walk(app, "↓↓↓↑").join(" ")).toBe("a b b a");
});

/** A store that nothing reads and an island come before the path that goes on. */
const BRANCHED = structureOf([
  { name: "embd", op: "GET_ROWS", src: ["table", "tokens"] },
  { name: "store", op: "CPY", src: ["embd", "cache"] },
  { name: "turned", op: "VIEW", role: "view", src: ["w"] },
  { name: "mul", op: "MUL_MAT", src: ["turned", "embd"] },
  { name: "island", op: "DUP", src: ["other"] },
  { name: "logits", op: "SCALE", src: ["mul"] },
  { name: "table" },
  { name: "w" },
  ...["tokens", "cache", "other"].map((name) => ({ name, role: "input" })),
]);

test("up and down keep to the path between the tokens and the result", async () => {
  expect(walk(await appOf(BRANCHED), "↓↓↓").join(" ")).toBe("embd mul logits");
  const app = await appOf(model(1));
  expect(walk(app, "↑↑↑↑↑↑").at(-1)).toBe("tokens");
});

test.each([
  ["store", "↓", "turned"],
  ["w", "↑", "store"],
  ["mul", "→", "island"],
  ["mul", "←", "turned"],
])("where a branch ends at %s, %s goes on in execution order", async (start, key, next) => {
  const app = await appOf(BRANCHED);
  app.select(BRANCHED.names.indexOf(start));
  expect(walk(app, key)).toEqual([next]);
});

test.each([false, true])("every tensor is reached, and only the ends stop", async (hidden) => {
  const { missed, stuck } = await deadEnds(BRANCHED, hidden);
  expect(missed).toEqual([]);
  const ends = ["no consumers from logits", "no sources from tokens"];
  expect(stuck.sort()).toEqual(hidden ? ends : [...ends, "no sources from table"].sort());
});

test("a folded box is entered at its first node or its last", async () => {
  const app = await appOf(model(3));
  const entered = [false, true].map((fromEnd) => {
    new Walker(app).enter(1, fromEnd);
    return app.structure.names[app.selection];
  });
  expect(entered).toEqual(["mul-1", "out-1"]);
});
