/** The colouring's number along the run, with its legend. A click goes to the node. */

import type { App } from "../app";
import { TITLES } from "../colouring";
import { context, div, extent, fill, h, span, themed } from "../dom";
import { clamp } from "../format";
import { CATEGORIES, css, gradient } from "../palette";

const MARKS = 6;

export function swatch(background: string, name = "gg-swatch"): HTMLElement {
  const element = span(name);
  element.style.background = background;
  return element;
}

export function strip(app: App): HTMLElement {
  const canvas = h("canvas", { "aria-label": "The chosen number along the run", role: "img" });
  const legend = div("gg-legend");
  const pointed = div("gg-pointed");
  let [width, height] = extent(canvas);
  const length = () => app.structure.nodes || app.structure.names.length;
  const bars = () => Math.min(length(), Math.floor(width / 2));

  /** The tensor that a bar stands for: the worst of those under it. */
  const tensorOf = (bar: number) => {
    const [start, stop] = [bar, bar + 1].map((b) => Math.floor((b * length()) / bars()));
    let found = -1;
    for (let index = start; index < stop; index++) found = app.colouring.worse(found, index);
    return found < 0 ? start : found;
  };
  const under = (event: MouseEvent) =>
    tensorOf(clamp(Math.floor((event.offsetX / width) * bars()), 0, bars() - 1));

  const draw = () => {
    const { colouring } = app;
    [width, height] = extent(canvas);
    const pen = context(canvas);
    const step = width / bars();
    const empty = themed(canvas, "line");
    for (let bar = 0; bar < bars(); bar++) {
      const index = tensorOf(bar);
      const colour = colouring.colour(index, app.palette);
      const share = colouring.categories ? 0.4 : Math.min(colouring.severity(index), 1);
      const tall = colour ? 3 + share * (height - MARKS - 3) : 2;
      pen.fillStyle = colour ? css(colour.map((c) => c * 0.94) as typeof colour) : empty;
      pen.fillRect(bar * step, height - tall, step > 5 ? step - 1 : step + 0.3, tall);
    }
    const marker = (index: number | null, colour: string, line: boolean) => {
      if (index === null || index < 0 || index >= length()) return;
      const x = ((index + 0.5) / length()) * width;
      pen.fillStyle = colour;
      pen.fill(new Path2D(`M${x - 4},0h8l-4,5z`));
      if (line) pen.fillRect(x - 0.75, 0, 1.5, height);
    };
    for (const index of app.state.flagged) marker(index, themed(canvas, "bad"), false);
    marker(app.selection, themed(canvas, "accent"), true);
    fill(legend, h("b", {}, TITLES[colouring.name]), ...key(app));
  };

  canvas.addEventListener("click", (event) => length() && app.select(under(event)));
  canvas.addEventListener("pointerleave", () => fill(pointed));
  canvas.addEventListener("pointermove", (event) => {
    if (!length()) return;
    const index = under(event);
    fill(
      pointed,
      h("b", {}, app.structure.names[index]),
      ` ${app.colouring.label(app.colouring.numbers[index])}`,
    );
  });
  app.on(["colours", "selection", "theme"], draw);
  app.onResize(canvas, draw);
  return div("gg-strip", div("gg-line", legend, pointed), canvas);
}

function key({ colouring, palette }: App): (HTMLElement | string | false)[] {
  const { categories, numbers, low, high, name } = colouring;
  if (categories) {
    return categories.map(
      (text, i) =>
        numbers.includes(i) &&
        span("gg-line", swatch(css(CATEGORIES[i % CATEGORIES.length])), text),
    );
  }
  const overflow =
    numbers.includes(name === "headroom" ? 0 : Infinity) &&
    span("gg-line", swatch(css(palette.above)), "not finite");
  if (!numbers.some(Number.isFinite)) return [overflow || "no values yet"];
  if (name === "nonfinite" && !high) return ["none"];
  const ends = (name === "headroom" ? [high, low] : [low, high]).map((x) => colouring.label(x));
  return [span("gg-line", ends[0], swatch(gradient(palette.heat), "gg-ramp"), ends[1]), overflow];
}
