/** The pane beside the graph: the selected tensor's header, statistics and tabs. */

import type { App } from "../app";
import { div, fill, h, iconButton, keepingFocus, latest, menu, span, tabs, themed } from "../dom";
import { count, opLabel, short } from "../format";
import { Words } from "../panels/words";
import { type Details, type Mode, WAITING, type Wire } from "../types";
import { blockPanel, histogramPanel, nodePanel } from "./panels";
import { Values } from "./values";

type Tab = "values" | "histogram" | "block" | "node";

/** An answer that comes within this time replaces the last without a flicker. */
const MOMENT_MS = 200;
const UNSEEN = "These values were in the kernel. Run the cell again to see them.";

const MODES: [Mode, string][] = [
  ["value", "This run"],
  ["reference", "Reference"],
  ["difference", "Difference"],
];

export class Inspector {
  readonly element: HTMLElement;
  readonly actions: HTMLElement;
  private readonly heading = div("gg-heading");
  private readonly stats = div("gg-stats");
  private readonly reason = h("div", { class: "gg-blank gg-reason", role: "status" });
  private readonly bar = div("gg-tabbar");
  private readonly panel = h("div", { class: "gg-panel", role: "tabpanel" });
  private readonly values: Values;
  private details: Details | null = null;
  private tokens: { revision: number; texts: string[] | null } = { revision: -1, texts: null };
  private readonly words: Words;
  private tab: Tab = "values";
  private mode: Mode = "value";
  private shown: Tab | null = null;
  private timer = 0;

  constructor(private readonly app: App) {
    this.values = new Values(app);
    this.words = new Words(app);
    this.actions = div(
      "gg-line",
      iconButton("close", "Close the tensor", () => app.select(null), "Esc"),
    );
    this.element = h(
      "section",
      { class: "gg-inspector", "aria-label": "Tensor" },
      div("gg-head", this.heading, this.actions),
      this.reason,
      this.stats,
      this.bar,
      this.panel,
    );
    app.on(["structure"], () => {
      this.details = null; // its index now means another tensor
    });
    app.on(["selection", "state"], () => {
      this.expect();
      void this.load();
    });
    app.on(["box"], () => this.shown === "block" && void this.drawPanel());
    app.on(["reveal"], () => {
      const lit = { backgroundColor: themed(this.element, "lit"), offset: 0 };
      this.heading.parentElement?.animate([lit], 700);
    });
  }

  /** Until another tensor arrives, the one on screen stays for a moment, under its own name. */
  private expect(): void {
    const index = this.app.selection;
    clearTimeout(this.timer);
    if (index === null) return;
    if (index === this.details?.index) this.present(this.details);
    else if (this.element.classList.contains("gg-stale") || !this.details) this.excuse(index, "");
    this.element.classList.toggle("gg-leaving", index !== this.details?.index);
    if (index !== this.details?.index)
      this.timer = setTimeout(() => this.excuse(index, WAITING), MOMENT_MS);
  }

  /** A tensor's name, with a reason in place of its values. */
  private excuse(index: number, reason: string): void {
    clearTimeout(this.timer);
    this.name(index);
    fill(this.reason, reason);
    this.element.classList.add("gg-stale");
  }

  private name(index: number, ...errors: (HTMLElement | false)[]): void {
    const [kind, name] = [this.app.kind(index), this.app.structure.names[index]];
    const facts = div(
      "gg-line",
      span("gg-pill gg-op", opLabel(kind)),
      h("code", {}, `${kind.type}  ne (${kind.ne.join(", ")})`),
      ...errors,
    );
    fill(this.heading, h("b", { class: "gg-tensor-name", title: name }, name), facts);
  }

  private present(details: Details): void {
    clearTimeout(this.timer);
    this.name(details.index, ...errorPills(details));
    this.element.classList.remove("gg-stale", "gg-leaving");
    this.element.dataset.index = `${details.index}`;
  }

  private readonly load = latest(async () => {
    const { app } = this;
    const index = app.selection;
    if (index === null) return;
    const { revision } = app.state;
    try {
      const details = await app.ask("describe", { index });
      if (details.tokenAxis !== null && this.tokens.revision !== revision) {
        this.tokens = { revision, ...(await app.ask("tokens").catch(() => ({ texts: null }))) };
      }
      if (index !== app.selection) return;
      if (index !== this.details?.index && this.shown !== "values") fill(this.panel);
      this.details = details;
      this.present(details);
      this.draw();
    } catch (error) {
      if (index !== app.selection) return;
      if (app.host.gone) return void (index === this.details?.index || this.excuse(index, UNSEEN));
      this.details = null;
      clearTimeout(this.timer);
      this.name(index);
      this.element.classList.remove("gg-stale", "gg-leaving");
      fill(this.stats);
      fill(this.bar);
      this.fail(error);
    }
  });

  private fail(error: unknown): void {
    const { gone } = this.app.host;
    const attributes = gone ? { class: "gg-blank" } : { class: "gg-blank gg-bad", role: "alert" };
    fill(this.panel, h("div", attributes, gone ? UNSEEN : (error as Error).message));
  }

  /** Those of what the panel shows: this run, the reference or their difference. */
  private readonly drawStats = latest(async () => {
    const { app, details, stats } = this;
    const mode = this.shownMode();
    if (!details) return;
    const caption = mode !== "value" && div("gg-stats-of", `Statistics of the ${mode}`);
    if (mode === "value") return fill(stats, ...statistics(details));
    const found = await app.ask("statistics", { index: details.index, mode }).catch(() => null);
    if (found && details === this.details && mode === this.shownMode())
      fill(stats, caption, ...statistics({ ...details, ...found }));
  });

  private shownMode(): Mode {
    const comparable = this.shown === "values" || this.shown === "histogram";
    return this.details?.compared && comparable ? this.mode : "value";
  }

  private draw(): void {
    const { details, app } = this;
    if (!details) return;
    const empty = details.shape.includes(0);
    const complete = details.missing === null && !empty;
    const offered: [Tab, string, boolean][] = [
      ["values", "Values", complete || (details.corners !== null && !empty)],
      ["histogram", "Histogram", complete],
      ["block", "Block", complete && details.block > 1 && app.host.live],
      ["node", "Node", true],
    ];
    const choices = offered
      .filter(([, , on]) => on)
      .map(([tab, text]): [Tab, string] => [tab, text]);
    this.shown = choices.some(([tab]) => tab === this.tab) ? this.tab : choices[0][0];
    const pickTab = (tab: Tab) => {
      this.tab = tab;
      fill(this.panel);
      this.draw();
    };
    const pickMode = (mode: string) => {
      this.mode = mode as Mode;
      if (this.shown !== "values") fill(this.panel);
      this.draw();
    };
    const comparable = details.compared && (this.shown === "values" || this.shown === "histogram");
    keepingFocus(this.bar, () =>
      fill(
        this.bar,
        tabs("gg-tabs", choices, this.shown ?? "node", pickTab),
        comparable && menu("Show", MODES, this.mode, pickMode),
      ),
    );
    const subject = `${details.index} ${this.shownMode()}`;
    if (this.stats.dataset.of !== subject) fill(this.stats);
    this.stats.dataset.of = subject;
    void this.drawStats();
    void this.drawPanel();
  }

  private readonly drawPanel = latest(async () => {
    const { app, details, shown, panel, values } = this;
    if (!details || details.index !== app.selection) return;
    const mode = details.compared ? this.mode : "value";
    if (shown === "values") {
      if (panel.firstChild !== values.element) fill(panel, values.element);
      return values.show({ details, mode, tokens: this.tokens.texts, words: this.words });
    }
    try {
      const content =
        shown === "node"
          ? nodePanel(app, details)
          : await (shown === "block"
              ? blockPanel(app, details)
              : histogramPanel(app, details, mode));
      if (details === this.details) keepingFocus(panel, () => fill(panel, content));
    } catch (error) {
      this.fail(error);
    }
  });
}

function errorPills({ error, reported }: Details): (HTMLElement | false)[] {
  const pill = (text: string, x: Wire, title: string) =>
    h("span", { class: "gg-pill gg-error", title }, `${text} ${short(x, 2)}`);
  const differs = reported !== null && (error === null || short(reported, 2) !== short(error, 2));
  return [
    error !== null && pill("NMSE", error, "Between this run and the reference"),
    differs &&
      pill("report's NMSE", reported, "As the report measured it, which colours the graph"),
  ];
}

function statistics({ stats, corners, missing, shape }: Details): (HTMLElement | false)[] {
  if (shape.includes(0)) return [div("gg-why", "This tensor is empty.")];
  const sum = corners?.sum != null && ` Its printed sum is ${short(corners.sum, 7)}.`;
  const known = corners
    ? "Only corners are known"
    : stats
      ? "Only statistics are known"
      : "No values";
  const why = missing !== null && div("gg-why", `${known}: ${missing}.`, sum);
  if (!stats) return [why];
  const figure = (name: string, text: string, exact: unknown, alarm = false) =>
    h(
      "div",
      { class: alarm ? "gg-stat gg-alarm" : "gg-stat", "data-stat": name, title: `${exact}` },
      span("gg-muted", name),
      h("b", {}, text),
    );
  const [nan, above, below, zero] = [stats.nan, stats.pos_inf, stats.neg_inf, stats.zero].map(
    Number,
  );
  return [
    ...["min", "max", "mean", "std", "sum"].map((name) =>
      figure(name, short(stats[name]), stats[name]),
    ),
    figure("NaN", count(nan), nan, nan > 0),
    figure("Inf", count(above + below), `${above} +Inf, ${below} -Inf`, above > 0),
    figure("zero", count(zero), zero),
    why,
  ];
}
