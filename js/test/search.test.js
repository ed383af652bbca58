import { expect, test } from "vitest";
import { find } from "../src/graph/search";
import { appOf, model, structureOf } from "./graphs";

async function found(structure, query) {
  return find(await appOf(structure), query).map((index) => structure.names[index]);
}

test.each([
  ["", []],
  [" LOGITS ", ["logits"]],
  ["soft_max", ["out-0", "out-1"]],
  ["q8_0", ["w-0", "w-1"]],
  ["input", ["tokens", "mask"]],
  ["mul_mat -1", ["mul-1"]],
  ["mul_mat f16", []],
  ["?-*", ["w-0", "w-1"]],
  ["*u*-0", ["mul-0", "out-0"]],
  ["mask**", ["mask"]],
  ["ou?", []],
  [".*", []],
  ["matmul", ["mul-0", "mul-1"]],
  ["softmax -0", ["out-0"]],
  ["embedding", ["embd"]],
  ["#4", ["mul-1"]],
  ["Node 4", ["mul-1"]],
  ["1", ["mul-0", "mul-1", "view-1", "out-1", "mask", "w-1"]],
  ["#99", []],
])("%j finds %j", async (query, names) => {
  expect(await found(model(2), query)).toEqual(names);
});

test("an exact name comes first", async () => {
  const structure = structureOf(["Qcur-10", "Qcur-1 (view)", "Qcur-1"].map((name) => ({ name })));
  expect(await found(structure, "qcur-1")).toEqual(["Qcur-1", "Qcur-10", "Qcur-1 (view)"]);
  expect(await found(structure, "qcur-1 (view)")).toEqual(["Qcur-1 (view)"]);
});

test("a pattern that would stall a regular expression is matched", async () => {
  const names = ["a".repeat(60), `${"a".repeat(60)}b`];
  const structure = structureOf(names.map((name) => ({ name })));
  expect(await found(structure, `${"*a".repeat(30)}*b`)).toEqual([names[1]]);
});

test("labels match, and after them the functions that built a node", async () => {
  const structure = structureOf([
    { name: "kq", op: "MUL_MAT", builder: "llm_graph_context::build_attn" },
    { name: "node_1", op: "MUL_MAT", label: "attn_output projection" },
  ]);
  expect(await found(structure, "attn")).toEqual(["node_1", "kq"]);
  expect(await found(structure, "context")).toEqual([]);
  expect(await found(structure, "context::build_attn")).toEqual(["kq"]);
});
