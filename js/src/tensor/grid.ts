/** The exact numbers at a plane's edges and around the selection, with ellipses that expand. */

import type { App } from "../app";
import { button, div, fill, h, keepingFocus, latest, span } from "../dom";
import { count, parse, short } from "../format";
import { css, type Shades } from "../palette";
import { type Box, EVERY } from "../types";
import { point } from "./slice";
import { elementAt, requestFor, type Subject, tokenAt } from "./subject";

const EDGE = 3;
const WHOLE = 8;
const EXPANSION = 8;
/** On each axis. Past this, the earliest expansions close again. */
const MOST_EXPANDED = 64;
const MOST_AHEAD = 4096;

/** An index, or the start and stop of those that an ellipsis hides. */
type Line = number | [number, number];

const range = (start: number, stop: number) =>
  Array.from({ length: Math.max(0, stop - start) }, (_, i) => start + i);

export function withGaps(indices: number[], length: number): Line[] {
  return [...indices, length].flatMap((index, i): Line[] => {
    const expected = i ? indices[i - 1] + 1 : 0;
    return [
      ...(index > expected ? [[expected, index] as Line] : []),
      ...(index < length ? [index] : []),
    ];
  });
}

export class Grid {
  readonly element = div("gg-grid");
  private subject: Subject | null = null;
  private expanded: number[][] = [[], []];
  private shown: { subject: Subject; indices: number[][]; values: string[] } | null = null;
  private loading = Promise.resolve();
  private ahead: { subject: Subject; indices: number[][]; values: Promise<string[]> } | null = null;

  constructor(
    private readonly app: App,
    private readonly shades: () => Shades | null,
  ) {
    app.on(["theme", "labels"], () => this.draw());
  }

  show(subject: Subject): void {
    const identity = (s: Subject | null) =>
      s && `${s.details.index} ${s.details.shape} ${s.plane.y} ${s.plane.x}`;
    const numbers = (s: Subject | null) => s && `${s.mode} ${s.plane.fixed}`;
    if (identity(subject) !== identity(this.subject)) {
      [this.expanded, this.shown] = [[[], []], null];
      fill(this.element);
    } else if (numbers(subject) !== numbers(this.subject))
      this.element.classList.add("gg-outdated");
    this.subject = subject;
    this.loading = this.load();
  }

  /** An element's number, if the table has it. That spares a request to the kernel. */
  async known(subject: Subject, at: number[]): Promise<string | undefined> {
    await this.loading;
    if (this.shown?.subject !== subject) return undefined;
    const { indices, values } = this.shown;
    const [row, column] = [at[subject.plane.y], at[subject.plane.x]];
    const [y, x] = [indices[0].indexOf(row), indices[1].indexOf(column)];
    const here = y >= 0 && x >= 0 && `${elementAt(subject.plane, row, column)}` === `${at}`;
    return here ? values[y * indices[1].length + x] : undefined;
  }

  /** Fetches the numbers for any element of `box`, while the kernel is asked which one it is. */
  expect(box: Box): void {
    const { subject } = this;
    if (!subject) return;
    const indices = this.wanted(subject, box, MOST_AHEAD);
    if (indices[0].length * indices[1].length > MOST_AHEAD) return;
    this.ahead = { subject, indices, values: this.fetch(subject, indices) };
    this.ahead.values.catch(() => {}); // `load` reports it, if it comes to need them
  }

  private async fetch(subject: Subject, [rows, columns]: number[][]): Promise<string[]> {
    const { ahead } = this;
    this.ahead = null;
    if (ahead?.subject === subject) {
      const [ys, xs] = [rows, columns].map((own, axis) =>
        own.map((i) => ahead.indices[axis].indexOf(i)),
      );
      if (!ys.includes(-1) && !xs.includes(-1)) {
        const values = await ahead.values;
        return ys.flatMap((y) => xs.map((x) => values[y * ahead.indices[1].length + x]));
      }
    }
    return (await this.app.ask("grid", { ...requestFor(subject), rows, columns })).values;
  }

  private wanted({ details, plane }: Subject, box = this.app.box, most = 2 * WHOLE): number[][] {
    return [plane.y, plane.x].map((own, axis) => {
      const length = details.shape[own];
      if (length <= WHOLE) return range(0, length);
      const [start, stop] = box?.[own] ?? [0, 0];
      const selected = range(start, Math.min(stop, start + (stop - start < length ? most : 0)));
      const all = new Set([
        ...range(0, EDGE),
        ...range(length - EDGE, length),
        ...selected,
        ...this.expanded[axis],
      ]);
      return [...all].filter((index) => index < length).sort((a, b) => a - b);
    });
  }

  private readonly load = latest(async () => {
    const { subject } = this;
    if (!subject) return;
    try {
      const indices = this.wanted(subject);
      const found = subject.details.corners
        ? fromCorners(subject)
        : { indices, values: await this.fetch(subject, indices) };
      if (subject !== this.subject) return;
      this.shown = { subject, ...found };
      this.element.classList.remove("gg-outdated");
      this.draw();
    } catch (error) {
      if (subject !== this.subject) return;
      if (this.app.host.gone && this.shown) return this.draw();
      this.element.classList.remove("gg-outdated");
      fill(this.element, div("gg-muted", (error as Error).message));
    }
  });

  draw(): void {
    if (!this.shown) return;
    const { app } = this;
    const { subject, indices, values } = this.shown;
    const { details, plane } = subject;
    const [rows, columns] = [plane.y, plane.x].map((own, axis) =>
      withGaps(indices[axis], details.shape[own]),
    );
    const shades = this.shades();
    const label = (own: number, index: number) => {
      const token = tokenAt(subject, own, index);
      return [token !== null && span("gg-token", token), `${index}`];
    };
    const ellipsis = (axis: number, [start, stop]: [number, number]) => {
      const [text, noun] = axis ? ["⋯", "columns"] : ["⋮", "rows"];
      if (details.corners)
        return h("span", { title: `${count(stop - start)} ${noun} that are not known here` }, text);
      const expand = () => {
        this.expanded[axis] = [
          ...this.expanded[axis],
          ...range(start, Math.min(stop, start + EXPANSION)),
        ].slice(-MOST_EXPANDED);
        void this.load();
      };
      return button(text, expand, {
        class: "gg-ellipsis",
        "aria-label": `Show more ${noun}`,
        title: `${count(stop - start)} more ${noun}`,
      });
    };
    const cell = (row: number, column: number) => {
      const text = values[indices[0].indexOf(row) * indices[1].length + indices[1].indexOf(column)];
      const at = elementAt(plane, row, column);
      const selected = app.box?.every(
        ([start, stop], axis) => start <= at[axis] && at[axis] < stop,
      );
      const attributes = {
        title: text,
        "data-at": `${row},${column}`,
        class: selected && "gg-chosen",
        onclick: () => app.choose(details.index, point(at)),
      };
      const element = h(
        "td",
        attributes,
        details.integer ? text.replace(/\.0$/, "") : short(text, 5),
      );
      if (shades) element.style.setProperty("--gg-tint", css(shades.of(parse(text), app.palette)));
      if (!Number.isFinite(parse(text))) element.classList.add("gg-odd");
      return element;
    };
    const head = h(
      "tr",
      {},
      h("th"),
      ...columns.map((c) =>
        h("th", {}, ...(typeof c === "number" ? label(plane.x, c) : [ellipsis(1, c)])),
      ),
    );
    const body = rows.map((r) =>
      typeof r === "number"
        ? h(
            "tr",
            {},
            h("th", {}, ...label(plane.y, r)),
            ...columns.map((c) => (typeof c === "number" ? cell(r, c) : h("th", {}, "⋯"))),
          )
        : h(
            "tr",
            {},
            h("th", {}, ellipsis(0, r)),
            ...columns.map((c) => h("th", {}, typeof c === "number" ? "⋮" : "⋱")),
          ),
    );
    const pooled =
      plane.fixed.includes(EVERY) &&
      !details.corners &&
      div("gg-muted", "These numbers are at index 0 of the pooled axes.");
    keepingFocus(this.element, () => fill(this.element, h("table", {}, head, ...body), pooled));
  }
}

/** The part of a log's or an offline page's corners that lies in the plane. */
export function fromCorners({ details, plane }: Subject): {
  indices: number[][];
  values: string[];
} {
  const { indices, values } = details.corners ?? { indices: [], values: [] };
  const [rows, columns] = [indices[plane.y], indices[plane.x]];
  const valueAt = (at: number[]) => {
    const places = at.map((index, axis) => indices[axis].indexOf(index));
    if (places.includes(-1)) throw new Error("These numbers are not known here.");
    return values[places.reduce((flat, place, axis) => flat * indices[axis].length + place, 0)];
  };
  return {
    indices: [rows, columns],
    values: rows.flatMap((row) => columns.map((column) => valueAt(elementAt(plane, row, column)))),
  };
}
