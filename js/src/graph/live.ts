/** The stepping controls. */

import type { App } from "../app";
import { button, div, fill, h, icon, iconButton, span, textBox } from "../dom";
import { plural } from "../format";

const NON_FINITE = "nonfinite";

export class LiveControls {
  readonly element: HTMLElement;
  readonly keys: Record<string, () => unknown>;
  private running = false;
  private readonly play = iconButton("play", "Continue", () => this.resume(), "C");

  constructor(private readonly app: App) {
    const runTo = () => app.selection !== null && app.command("run_to", { index: app.selection });
    this.keys = {
      s: () => app.command("step", { count: 1 }),
      b: () => app.command("step", { count: -1 }),
      c: () => this.resume(),
      r: runTo,
    };
    const target = iconButton("target", "Run to the selection", runTo, "R");
    const reset = iconButton("reset", "Reset steps and edits", () => app.command("reset"));
    const status = h("span", { class: "gg-position", role: "status" });
    const back = iconButton("back", "Step back", this.keys.b, "B");
    const step = iconButton("step", "Step", this.keys.s, "S");
    this.element = div(
      "gg-float gg-live",
      back,
      step,
      this.play,
      target,
      this.breakpoints(),
      reset,
      status,
    );
    app.on(["state", "selection"], () => {
      const { position, edits } = app.state;
      const { nodes } = app.structure;
      this.element.hidden = !nodes;
      target.disabled = app.selection === null || app.selection >= nodes;
      reset.disabled = position === null && !edits;
      const place =
        position !== null && (position < 0 ? "at the start" : `node ${position} of 0–${nodes - 1}`);
      status.textContent = [place, edits && plural(edits, "edit")].filter(Boolean).join(" · ");
    });
  }

  /** The kernel runs for a moment at a time, so the graph fills in and a second click pauses. */
  private async resume(): Promise<void> {
    const { app } = this;
    this.setRunning(!this.running);
    if (!this.running) return;
    app.report(null);
    await app.attempt(async () => {
      while (this.running && !(await app.ask("resume").finally(app.sync)).stopped);
    });
    this.setRunning(false);
  }

  private setRunning(running: boolean): void {
    this.running = running;
    fill(this.play, icon(running ? "pause" : "play"));
    this.play.setAttribute("aria-label", running ? "Pause" : "Continue");
  }

  private breakpoints(): HTMLElement {
    const { app } = this;
    const set = (point: string, on: boolean) => {
      const others = app.state.breakpoints.filter((other) => other !== point);
      return app.command("breakpoints", { points: on ? [...others, point] : others });
    };
    const add = (text: string) => {
      input.value = "";
      if (text.trim()) void set(text.trim(), true);
    };
    const input = textBox("Break on a name or op", add, {
      placeholder: "Break on: Qcur-* or ROPE",
    });
    const tick: HTMLInputElement = h("input", {
      type: "checkbox",
      onchange: () => set(NON_FINITE, tick.checked),
    });
    const list = div("gg-points");
    const summary = h(
      "summary",
      { class: "gg-button gg-square", "aria-label": "Breakpoints", title: "Breakpoints" },
      icon("stop"),
    );
    app.on(["state"], () => {
      const points = app.state.breakpoints;
      tick.checked = points.includes(NON_FINITE);
      summary.classList.toggle("gg-armed", points.length > 0);
      const chip = (point: string) =>
        button(span("gg-line", point, icon("close")), () => set(point, false), {
          class: "gg-pill",
          "aria-label": `Remove the breakpoint ${point}`,
        });
      fill(list, ...points.filter((point) => point !== NON_FINITE).map(chip));
    });
    return h(
      "details",
      { class: "gg-breakpoints" },
      summary,
      div("gg-popover", input, list, h("label", {}, tick, "Break on NaN or Inf")),
    );
  }
}
