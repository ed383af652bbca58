/** The Values tab: the controls, heatmap and grid, and what is selected in them. */

import type { App } from "../app";
import {
  button,
  div,
  fill,
  h,
  icon,
  iconButton,
  keepingFocus,
  latest,
  menu,
  span,
  textBox,
} from "../dom";
import { type Box, EVERY, type Plane } from "../types";
import { Grid } from "./grid";
import { Heatmap } from "./heatmap";
import { isPoint, parseSlice, point, sliceText } from "./slice";
import { requestFor, type Subject, tokenAt } from "./subject";

export class Values {
  readonly element: HTMLElement;
  private readonly jumps = div("gg-line");
  private readonly axes = div("gg-axes");
  private readonly readout = h("div", { class: "gg-readout gg-line", role: "status" });
  private readonly slice = textBox("Slice", (text) => this.typed(text), {
    class: "gg-slice",
    title: "A NumPy index, such as 2, 10:20",
  });
  private readonly copier = iconButton("copy", "Copy as Python", () => this.copy());
  private readonly heatmap: Heatmap;
  private readonly grid: Grid;
  private subject: Subject | null = null;

  constructor(private readonly app: App) {
    this.heatmap = new Heatmap(
      app,
      () => this.grid.draw(),
      (cell) => this.grid.expect(cell),
    );
    this.grid = new Grid(app, () => (this.heatmap.element.hidden ? null : this.heatmap.shades));
    const top = div("gg-controls", div("gg-line gg-grow", this.slice, this.copier), this.jumps);
    this.element = div(
      "gg-values",
      top,
      this.axes,
      this.heatmap.element,
      this.readout,
      this.grid.element,
    );
    app.on(["labels"], () => void this.read());
    app.on(["box"], () => this.subject?.details.index === app.selection && this.boxChanged());
  }

  show(next: Omit<Subject, "plane">): void {
    const { details } = next;
    const before = this.subject;
    const same =
      before?.details.index === details.index && `${before.details.shape}` === `${details.shape}`;
    this.heatmap.element.hidden = details.missing !== null;
    this.setPlane({ ...next, plane: same ? before.plane : details.plane });
    this.drawControls();
    if (same) return void this.read();
    fill(this.readout);
    this.boxChanged();
  }

  private setPlane(subject: Subject): void {
    this.subject = subject;
    if (!this.heatmap.element.hidden) this.heatmap.show(subject);
    this.grid.show(subject);
  }

  private boxChanged(): void {
    const { subject, heatmap } = this;
    const { box } = this.app;
    if (!subject) return;
    const { shape, corners } = subject.details;
    this.slice.value = box ? sliceText(box, shape) : "";
    this.slice.placeholder = `Slice, such as ${sliceText(
      shape.map((n, axis) => [0, axis < 3 ? 1 : Math.min(n, 8)]),
      shape,
    )}`;
    const foreign = box && `${box}` !== heatmap.chosen;
    const plane = foreign && !corners ? planeFor(box, subject.plane) : subject.plane;
    if (JSON.stringify(plane) === JSON.stringify(subject.plane)) this.grid.show(subject);
    else {
      this.setPlane({ ...subject, plane });
      this.drawControls();
    }
    if (foreign) heatmap.reveal(box);
    heatmap.chosen = "";
    void this.read();
  }

  private typed(text: string): void {
    const { app, subject } = this;
    app.report(null);
    void app.attempt(
      async () =>
        subject &&
        app.choose(app.selection, text.trim() ? parseSlice(text, subject.details.shape) : null),
    );
  }

  private async copy(): Promise<void> {
    if (!this.subject) return;
    const { python, shape } = this.subject.details;
    const text = this.app.box
      ? `${python}[${sliceText(this.app.box, shape)}]`
      : `${python}.numpy()`;
    try {
      await navigator.clipboard.writeText(text);
      fill(this.copier, icon("check"));
      setTimeout(() => fill(this.copier, icon("copy")), 1200);
    } catch {
      // Browsers offer the clipboard only to secure pages.
      const box = textBox("Python for the selection", () => {}, {
        value: text,
        readonly: true,
        class: "gg-grow",
      });
      fill(this.readout, span("gg-muted", "Copy this:"), box);
      box.select();
    }
  }

  private jump(target: string, mode = this.subject?.mode): Promise<void> {
    const { app } = this;
    const index = app.selection;
    return app.attempt(async () => {
      const { at } = await app.ask("locate", { index, mode, target });
      if (!at) throw new Error("There is no such element.");
      if (index !== app.selection) return;
      app.choose(index, point(at));
      this.heatmap.reveal(point(at));
    });
  }

  private drawControls(): void {
    const { app, subject } = this;
    if (!subject) return;
    const { details, plane } = subject;
    const { shape, stats, compared, missing, corners } = details;
    const odd = stats && (stats.nan ? "NaN" : stats.pos_inf || stats.neg_inf ? "Inf" : "");
    const jump = (text: string, title: string, go: () => unknown) =>
      button(text, go, { title, "aria-label": title, class: "gg-button gg-outlined" });
    const jumps = [
      jump("max", "Jump to the maximum", () => this.jump("max")),
      jump("min", "Jump to the minimum", () => this.jump("min")),
      odd &&
        jump(`first ${odd}`, `Jump to the first ${odd}`, () => this.jump("nonfinite", "value")),
      compared &&
        jump("worst", "Jump to the worst difference", () => this.jump("largest", "difference")),
    ];
    keepingFocus(this.jumps, () => fill(this.jumps, ...(missing === null ? jumps : [])));

    const change = (next: Partial<Plane>) =>
      this.subject && this.setPlane({ ...this.subject, plane: { ...this.subject.plane, ...next } });
    const turn = (y: number, x: number) => {
      change({
        y,
        x,
        fixed: (this.subject ?? subject).plane.fixed.map((at, axis) =>
          axis === x || axis === y ? 0 : at,
        ),
      });
      this.drawControls();
    };
    const usable = [3, 2, 1, 0].filter(
      (axis) => shape[axis] > 1 || axis === plane.x || axis === plane.y,
    );
    const options = usable.map((axis): [string, string] => [
      `${axis}`,
      `ne${3 - axis} · ${shape[axis]}`,
    ]);
    const chooser = div(
      "gg-line",
      span("gg-muted", "rows"),
      menu("Rows", options, `${plane.y}`, (y) =>
        turn(Number(y), Number(y) === plane.x ? plane.y : plane.x),
      ),
      iconButton("swap", "Swap rows and columns", () => turn(plane.x, plane.y)),
      span("gg-muted", "columns"),
      menu("Columns", options, `${plane.x}`, (x) =>
        turn(Number(x) === plane.y ? plane.x : plane.y, Number(x)),
      ),
    );
    const slider = (axis: number) => {
      const stops = corners?.indices[axis];
      const set = () => {
        const at = all.checked ? EVERY : (stops?.[range.valueAsNumber] ?? range.valueAsNumber);
        change({ fixed: (this.subject ?? subject).plane.fixed.with(axis, at) });
        name(at);
      };
      const name = (at: number) =>
        fill(
          text,
          at === EVERY ? "all" : `${at} `,
          at !== EVERY && span("gg-token", tokenAt(subject, axis, at)),
        );
      const slide = () => {
        all.checked = false;
        set();
      };
      const at = Math.max(plane.fixed[axis], 0);
      const range = h("input", {
        type: "range",
        "aria-label": `ne${3 - axis}`,
        min: 0,
        max: (stops?.length ?? shape[axis]) - 1,
        value: stops?.indexOf(at) ?? at,
        oninput: slide,
      });
      const all = h("input", {
        type: "checkbox",
        "aria-label": `Pool over ne${3 - axis}`,
        checked: plane.fixed[axis] === EVERY,
        onchange: set,
      });
      const text = span("gg-at");
      name(plane.fixed[axis]);
      return div(
        "gg-line gg-slider",
        span("gg-muted", `ne${3 - axis}`),
        range,
        text,
        !stops && h("label", { title: "Show the extremes over this whole axis" }, all, "all"),
      );
    };
    const sliders = usable.filter((axis) => axis !== plane.x && axis !== plane.y).map(slider);
    const preview = div(
      "gg-muted",
      `A preview: the heatmap holds the extremes${sliders.length ? " over every plane" : ""}, and the table the corners.`,
    );
    keepingFocus(this.axes, () =>
      fill(this.axes, ...(app.host.live || missing !== null ? [chooser, ...sliders] : [preview])),
    );
  }

  /** Shows the selection's exact value, beside its reference and a box to edit it in. */
  private readonly read = latest(async () => {
    const { app, subject } = this;
    const { box } = app;
    if (!subject || !box || subject.details.missing !== null) return fill(this.readout);
    const { index, shape, compared, tokenAxis, vocabularyAxis } = subject.details;
    const at = box.map(([start]) => start);
    const exact = async (mode: string) => {
      const known = mode === subject.mode ? await this.grid.known(subject, at) : undefined;
      if (known !== undefined) return known;
      const plane = { y: 2, x: 3, fixed: at };
      return (
        await app.ask("grid", {
          ...requestFor(subject),
          mode,
          plane,
          rows: [at[2]],
          columns: [at[3]],
        })
      ).values[0];
    };
    if (!app.host.live || app.host.gone) {
      const known = isPoint(box) && (await this.grid.known(subject, at));
      return fill(this.readout, known && `[${sliceText(box, shape)}] = ${known}`);
    }
    const modes = isPoint(box) ? (compared ? ["value", "reference", "difference"] : ["value"]) : [];
    const [value, ...others] = await Promise.all(modes.map(exact)).catch(() => []);
    if (subject.details.index !== this.subject?.details.index) return;
    const edit = (text: string) => app.command("edit_value", { index, box, text });
    const input = textBox("Edit the selected elements", edit, {
      value,
      placeholder: "set all to…",
      title: "Type a number and press Enter to see what changes",
    });
    const [token, word] = [tokenAxis, vocabularyAxis].map(
      (axis) => axis !== null && isPoint(box) && tokenAt(subject, axis, at[axis]),
    );
    const beside = others.map((text, i) => span("", span("gg-muted", i ? "Δ " : "ref "), text));
    keepingFocus(this.readout, () =>
      fill(
        this.readout,
        span("", `[${sliceText(box, shape)}]`),
        word && span("gg-token", word),
        token && vocabularyAxis !== null && span("gg-muted", "after"),
        token && span("gg-token", token),
        "=",
        input,
        ...beside,
      ),
    );
  });
}

/** A plane that shows a box: its own two long axes if it has two, and its place on the others. */
export function planeFor(box: Box, plane: Plane): Plane {
  const long = [0, 1, 2, 3].filter((axis) => box[axis][1] - box[axis][0] > 1);
  let { y, x } = plane;
  if (long.length > 1 && !(long.includes(y) && long.includes(x))) [y, x] = long.slice(-2);
  else if (long.length === 1 && long[0] !== y && long[0] !== x) y = long[0];
  return { y, x, fixed: box.map(([start], axis) => (axis === y || axis === x ? 0 : start)) };
}
