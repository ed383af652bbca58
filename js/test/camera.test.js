import { expect, test } from "vitest";
import { Camera, cellsIn } from "../src/tensor/camera";

const cameraOn = (lengths, room = [200, 500]) => Object.assign(new Camera(), { lengths, room });
const inSight = (camera) => [...camera.seen(0), ...camera.seen(1)];

test("the whole plane is in sight at first", () => {
  const camera = cameraOn([100, 1000]);
  expect([camera.cell(0), camera.cell(1)]).toEqual([2, 0.5]);
  expect(inSight(camera)).toEqual([0, 100, 0, 1000]);
  expect([camera.pixel(1, 300), camera.element(1, 150)]).toEqual([150, 300]);
  expect([camera.element(0, -5), camera.element(0, 999)]).toEqual([0, 99]);
  expect(camera.pan([10, 10])).toBe(false);
});

test("a small tensor's cells do not fill the room", () => {
  const camera = cameraOn([2, 3]);
  camera.zoom(10);
  expect([camera.cell(0), camera.cell(1)]).toEqual([27.5, 85]);
  expect(inSight(camera)).toEqual([0, 2, 0, 3]);
});

test("zooming keeps the element under the pointer", () => {
  const camera = cameraOn([100, 1000]);
  camera.zoom(4, [50, 400]);
  expect(camera.cell(1)).toBeCloseTo(2);
  expect(camera.pixel(0, 25)).toBeCloseTo(50);
  expect(camera.pixel(1, 800)).toBeCloseTo(400);
});

test("zooming ends where a cell holds a number, and where all is in sight", () => {
  const camera = cameraOn([100, 1000]);
  camera.zoom(1e9);
  expect(camera.cell(0)).toBeCloseTo(22);
  expect(camera.cell(1)).toBeCloseTo(68);
  camera.zoom(1e-12);
  expect(inSight(camera)).toEqual([0, 100, 0, 1000]);
});

test("panning stops at the edge", () => {
  const camera = cameraOn([100, 1000]);
  camera.zoom(1e9);
  expect(camera.pan([1e6, -1e6])).toBe(true);
  expect(inSight(camera)).toEqual([90, 100, 0, 8]);
  expect(camera.pan([1, -1])).toBe(false);
});

test("a framed box fills the room on one axis, and is centred on the other", () => {
  const camera = cameraOn([100, 1000]);
  camera.frame([
    [40, 42],
    [600, 700],
  ]);
  expect(camera.pixel(1, 600)).toBeCloseTo(0);
  expect(camera.pixel(1, 700)).toBeCloseTo(500);
  expect(camera.pixel(0, 41)).toBeCloseTo(100);
});

test("cells under a pixel and a half are asked for in bins", () => {
  expect(cameraOn([100, 1000]).wanted()).toEqual([
    [0, 100, 1],
    [0, 1000, 4],
  ]);
});

test("a tile of a huge plane covers it, and fits in one reply of 240 KB", () => {
  const [rows, columns] = cameraOn([49152, 8191], [2000, 3000]).wanted();
  expect([...rows.slice(0, 2), ...columns.slice(0, 2)]).toEqual([0, 49152, 0, 8191]);
  expect(4 * cellsIn(rows) * cellsIn(columns)).toBeLessThanOrEqual(240_000);
});
