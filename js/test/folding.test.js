import { expect, test } from "vitest";
import { Folding } from "../src/graph/folding";
import { appOf, layer, model, structureOf } from "./graphs";

async function foldingOf(structure) {
  const app = await appOf(structure);
  const folding = new Folding(app);
  folding.rebuild();
  return { app, folding, at: (name) => structure.names.indexOf(name) };
}

/** Boxes and edges in words: a run of folded groups is [0,1], and a stub ends in '. */
function drawn(app, folding) {
  const { items, edges } = folding.visible();
  const word = ({ tensor, groups, stub }) => {
    if (groups) return `[${groups}]`;
    return stub ? `${app.structure.names[tensor]}'` : app.structure.names[tensor];
  };
  const words = new Map(items.map((item) => [item.key, word(item)]));
  return {
    boxes: [...words.values()].sort(),
    edges: edges.map(([from, to]) => `${words.get(from)} > ${words.get(to)}`).sort(),
  };
}

test("layers start as one box", async () => {
  const { app, folding } = await foldingOf(model(3));
  expect(drawn(app, folding)).toEqual({
    boxes: ["[0,1,2]", "embd", "logits", "mask", "tokens"],
    edges: ["[0,1,2] > logits", "embd > [0,1,2]", "mask > [0,1,2]", "tokens > embd"],
  });
});

test("an open layer splits the run, and has its own copy of the mask", async () => {
  const { app, folding } = await foldingOf(model(4));
  folding.unfold(1);
  expect(drawn(app, folding).edges).toEqual([
    "[0] > mul-1",
    "[2,3] > logits",
    "embd > [0]",
    "mask > [0]",
    "mask > [2,3]",
    "mask' > out-1",
    "mul-1 > view-1",
    "out-1 > [2,3]",
    "tokens > embd",
    "view-1 > out-1",
    "w-1 > mul-1",
  ]);
});

test("an edge passes through a hidden view, unless that is selected", async () => {
  const { app, folding, at } = await foldingOf(model(1));
  app.hidden = { view: true, weight: true };
  expect(drawn(app, folding).boxes).toEqual(["embd", "logits", "mask", "mul-0", "out-0", "tokens"]);
  expect(drawn(app, folding).edges).toContain("mul-0 > out-0");
  app.select(at("view-0"));
  expect(drawn(app, folding).edges).toContain("view-0 > out-0");
});

test("a layer that opened for the selection closes behind it", async () => {
  const { folding, at } = await foldingOf(model(3));
  folding.unfold(0);
  expect(folding.reveal(at("out-0"))).toBe(false);
  expect(folding.reveal(at("out-1"))).toBe(true);
  folding.reveal(at("out-2"));
  expect(folding.visible().open).toEqual([0, 2]);
});

test("a new graph keeps open what the user opened", async () => {
  const { folding, at } = await foldingOf(model(3));
  folding.unfold(2);
  folding.reveal(at("out-0"));
  folding.rebuild();
  expect(folding.visible().open).toEqual([2]);
});

test("past 400 boxes, the layers that were opened first close", async () => {
  const { folding } = await foldingOf(model(103));
  for (let n = 0; n < 103; n++) folding.unfold(n);
  expect(folding.visible().open).toEqual([...Array(103).keys()].slice(3));
});

test("inner groups open and close with the outer one, and series stay apart", async () => {
  const groups = [layer(0, { last: 1 }), layer(0, { parent: 0 }), layer(1, { parent: 0 })];
  groups.push(layer(0, { noun: "block", series: 1 }));
  const tensors = [1, 2, 3].map((group) => ({ name: `w${group}`, group }));
  const { app, folding } = await foldingOf(structureOf(tensors, groups));
  expect(drawn(app, folding).boxes).toEqual(["[0]", "[3]"]);
  folding.unfold(2);
  expect(drawn(app, folding).boxes).toEqual(["[1]", "[3]", "w2"]);
  folding.fold(0);
  expect(folding.visible().open).toEqual([]);
});

/** Two layers, each of two parts with the same title. */
function modelWithParts() {
  const structure = model(2);
  for (const n of [0, 1])
    for (const names of [[`mul-${n}`, `w-${n}`, `view-${n}`], [`out-${n}`]]) {
      const series = structure.groups.length;
      structure.groups.push(layer(n, { noun: "node", title: "norm", parent: n, series }));
      for (const name of names) structure.parents[structure.names.indexOf(name)] = series;
    }
  return structure;
}

test("a layer opens to its parts, with its own copy of the mask", async () => {
  const { app, folding } = await foldingOf(modelWithParts());
  folding.unfold(1);
  expect(drawn(app, folding).edges).toEqual([
    "[0] > [4]",
    "[4] > [5]",
    "[5] > logits",
    "embd > [0]",
    "mask > [0]",
    "mask' > [5]",
    "tokens > embd",
  ]);
});

test("a node opens its part, and a new graph keeps that part open but not its namesakes", async () => {
  const { folding, at } = await foldingOf(modelWithParts());
  folding.reveal(at("out-1"));
  expect(folding.visible().open).toEqual([1, 5]);
  folding.unfold(5);
  folding.rebuild();
  expect(folding.visible().open).toEqual([1, 5]);
});
