import { expect, test } from "vitest";
import { Walker } from "../src/graph/keys";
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
