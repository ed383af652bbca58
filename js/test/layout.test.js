import { describe, expect, test } from "vitest";
import { arrange } from "../src/graph/cycles";
import { Folding } from "../src/graph/folding";
import { curve, frameKey, place } from "../src/graph/layout";
import { ROOT } from "../src/types";
import { crossings } from "./drawing";
import { appOf, layer, model, structureOf } from "./graphs";

const SIZE = { width: 100, height: 40 };
const middle = ({ x, width }) => x + width / 2;
const right = ({ x, width }) => x + width;
const bottom = ({ y, height }) => y + height;
const overlap = (a, b) => a.x < right(b) && b.x < right(a) && a.y < bottom(b) && b.y < bottom(a);
const holds = (a, b) => a.x <= b.x && a.y <= b.y && right(b) <= right(a) && bottom(b) <= bottom(a);

/** Lays out links such as "ab bc", between vertices named by a letter. */
function arranged(text) {
  const links = text.split(" ").map(([from, to]) => ({ from, to, offsets: [] }));
  const keys = links.flatMap(({ from, to }) => [from, to]);
  const { rects, ...rest } = arrange(new Map(keys.map((key) => [key, SIZE])), links);
  return { ...Object.fromEntries(rects), ...rest };
}

async function placed(structure, open) {
  const folding = new Folding(await appOf(structure));
  folding.rebuild();
  for (const group of open) folding.unfold(group);
  const visible = folding.visible();
  return { visible, ...place(visible, structure.groups, () => SIZE) };
}

test("a chain is a straight column", () => {
  const { a, b, c, width, height } = arranged("ab bc");
  expect([a.x, b.x, c.x, width]).toEqual([0, 0, 0, 100].map((x) => expect.closeTo(x)));
  expect([a.y, b.y, c.y, height]).toEqual([0, 66, 132, 172]);
});

test("a diamond is symmetric, and as narrow as its gap allows", () => {
  const { a, b, c, d, width } = arranged("ab ac bd cd");
  expect(b.y).toBe(c.y);
  expect(width).toBeCloseTo(214);
  expect([middle(a), middle(d)]).toEqual([expect.closeTo(107), expect.closeTo(107)]);
});

test("a residual edge goes around the boxes that it skips", () => {
  const { b, c, routes } = arranged("ab bc cd ad");
  for (const box of [b, c]) {
    const beside = routes[3].filter(({ y }) => box.y <= y && y <= bottom(box));
    expect(beside).toHaveLength(2);
    for (const { x } of beside) expect(Math.abs(x - middle(box))).toBeGreaterThan(box.width / 2);
  }
});

test("a cycle is laid out, with one edge going up", () => {
  const { routes } = arranged("ab bc ca");
  expect(routes.filter((points) => points[0].y > points.at(-1).y)).toHaveLength(1);
});

describe.each([[[]], [[1]], [[0, 1, 3]]])("a model with layers %j open", (open) => {
  test("has no box on another", async () => {
    const { visible, rects } = await placed(model(4), open);
    const boxes = visible.items.map(({ key }) => rects.get(key));
    for (const box of boxes) expect(boxes.filter((other) => overlap(box, other))).toEqual([box]);
  });

  test("has each box in its own frame, and in no other", async () => {
    const { visible, rects, width, height } = await placed(model(4), open);
    for (const { key, parent } of visible.items) {
      const box = rects.get(key);
      const touched = open.filter((group) => overlap(rects.get(frameKey(group)), box));
      expect(touched).toEqual(parent === ROOT ? [] : [parent]);
      const frame = rects.get(frameKey(parent)) ?? { x: 0, y: 0, width, height };
      expect(holds(frame, box)).toBe(true);
    }
  });

  test("has each edge run down from its source to its consumer", async () => {
    const { visible, rects, edges } = await placed(model(4), open);
    expect(edges.map(({ from, to }) => [from, to])).toEqual(visible.edges);
    for (const { from, to, points } of edges) {
      const [source, consumer] = [rects.get(from), rects.get(to)];
      expect([points[0].y, points.at(-1).y]).toEqual([bottom(source), consumer.y]);
      expect(Math.abs(points[0].x - middle(source))).toBeLessThan(source.width / 2);
      expect(Math.abs(points.at(-1).x - middle(consumer))).toBeLessThan(consumer.width / 2);
      const heights = points.map(({ y }) => y);
      expect(heights).toEqual(heights.toSorted((a, b) => a - b));
    }
  });
});

test.each([[[]], [[0]], [[1]], [[0, 1]]])(
  "layers that feed each other have no edge behind a box, with %j open",
  async (open) => {
    const names = ["a", "b", "c", "d", "e", "f"];
    const nodes = names.map((name, i) => ({
      name,
      op: "SQR",
      src: names.slice(Math.max(0, i - 2), i),
      group: i % 2,
    }));
    expect(await crossings(structureOf(nodes, [layer(0), layer(1)]), open)).toEqual([]);
  },
);

test("an edge that enters or leaves a frame half way passes beside its boxes", async () => {
  const chain = ["a", "b", "c", "d", "e"].map((name, i, names) => ({
    name,
    op: "SQR",
    src: [names[i - 1] ?? "first", ...(name === "e" ? ["side"] : [])],
    group: 0,
  }));
  const structure = structureOf(
    [
      { name: "first", op: "SQR" },
      { name: "late", op: "SQR" },
      { name: "side", op: "SQR", src: ["late"], group: 0 },
      ...chain,
      { name: "early", op: "SQR", src: ["a"], group: 0 },
      { name: "last", op: "ADD", src: ["e", "early"] },
    ],
    [layer(0)],
  );
  expect(await crossings(structure, [0])).toEqual([]);
});

test("a model file's tensors are a list, in the order of their layers", async () => {
  const tensors = [{ name: "b", group: 1 }, { name: "a", group: 0 }, { name: "output" }];
  const { rects } = await placed(structureOf(tensors, [layer(0), layer(1)]), [0]);
  const order = [...rects.keys()].sort((a, b) => rects.get(a).y - rects.get(b).y);
  expect(order).toEqual(["t2", "g0", "t1", "s1"]);
  expect(holds(rects.get("g0"), rects.get("t1"))).toBe(true);
});

test("an arrowhead points the way that its edge goes", () => {
  const [top, low] = [
    { x: 0, y: 0 },
    { x: 10, y: 20 },
  ];
  expect(curve([top, low])).toBe("M0,0C0,10 10,10 10,20m-3,-4l3,4l3,-4");
  expect(curve([low, top])).toBe("M10,20C10,10 0,10 0,0m-3,4l3,-4l3,4");
});
