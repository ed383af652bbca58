/** tests/widgets/test_fold.py bundles this and feeds it real models' structures, by name. */

import { readFileSync } from "node:fs";
import { crossings, deadEnds } from "./drawing";

const problems = {};
for (const [name, structure] of Object.entries(JSON.parse(readFileSync(0, "utf8")))) {
  const { groups } = structure;
  const layers = [...groups.keys()].filter((g) => groups[g].noun === "layer");
  const partsOf = (layer) => [...groups.keys()].filter((g) => groups[g].parent === layer);
  const last = layers.slice(-1).flatMap((layer) => [layer, ...partsOf(layer)]);
  problems[name] = [
    ...(await crossings(structure, [])),
    ...(await crossings(structure, layers.slice(0, 2))),
    ...(await crossings(structure, last)),
    ...(await crossings(structure, last, true)),
    ...(await deadEnds(structure)).missed,
    ...(await deadEnds(structure, true)).missed,
  ];
}
console.log(JSON.stringify(problems));
