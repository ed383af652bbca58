/** Small graphs, and an App that shows one without a browser. */

import { App } from "../src/app";
import { ROOT } from "../src/types";

/** Nodes come first and then leaves, as the kernel sends them. Sources are given by name. */
export function structureOf(tensors, groups = []) {
  const names = tensors.map(({ name }) => name);
  return {
    id: names.join(),
    nodes: tensors.filter(({ op }) => op).length,
    names,
    labels: Object.fromEntries(
      tensors.map(({ label }, i) => [i, label]).filter(([, text]) => text),
    ),
    function: [...tensors.keys()],
    functions: tensors.map(({ builder = "" }) => builder),
    kind: [...tensors.keys()],
    kinds: tensors.map(({ op, role, type = "f32", backend = null }) => ({
      op: op ?? "NONE",
      role: role ?? (op ? "node" : "weight"),
      type,
      ne: [4, 2],
      backend,
    })),
    sources: tensors.map(({ src = [] }) => src.map((name) => names.indexOf(name))),
    parents: tensors.map(({ group = ROOT }) => group),
    groups,
  };
}

export const layer = (n, more) => ({
  noun: "layer",
  first: n,
  last: n,
  parent: ROOT,
  series: 0,
  ...more,
});

/** embd, then mul-N, view-N and out-N in each layer, then logits. Every layer reads the mask. */
export function model(count) {
  const layers = [...Array(count).keys()];
  const nodes = layers.flatMap((n) => [
    { name: `mul-${n}`, op: "MUL_MAT", src: [`w-${n}`, n ? `out-${n - 1}` : "embd"], group: n },
    { name: `view-${n}`, op: "VIEW", role: "view", src: [`mul-${n}`], group: n },
    { name: `out-${n}`, op: "SOFT_MAX", src: [`view-${n}`, "mask"], group: n },
  ]);
  return structureOf(
    [
      { name: "embd", op: "GET_ROWS", src: ["tokens"] },
      ...nodes,
      { name: "logits", op: "SCALE", src: [`out-${count - 1}`] },
      { name: "tokens", role: "input", type: "i32" },
      { name: "mask", role: "input", type: "f16" },
      ...layers.map((n) => ({ name: `w-${n}`, type: "q8_0", group: n })),
    ],
    layers.map((n) => layer(n)),
  );
}

export async function appOf(structure) {
  const app = new App({
    revision: 0,
    selection: null,
    box: null,
    choose(selection, box) {
      Object.assign(this, { selection, box });
    },
    request: async () => ({ state: { revision: 0, single: false, colour: "op" }, structure }),
    watch() {},
  });
  await app.start();
  return app;
}
