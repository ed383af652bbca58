/** The pane beside the graph: the selected tensor's header, statistics and tabs. */

import type { App } from "../app";
import { div, fill, h, iconButton, keepingFocus, latest, menu, span, tabs } from "../dom";
import { count, opLabel, short } from "../format";
import type { Details, Mode } from "../types";
import { blockPanel, histogramPanel, nodePanel } from "./panels";
import { Values } from "./values";

type Tab = "values" | "histogram" | "block" | "node";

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
  private readonly bar = div("gg-tabbar");
  private readonly panel = h("div", { class: "gg-panel", role: "tabpanel" });
  private readonly values: Values;
  private details: Details | null = null;
  private tokens: { revision: number; texts: string[] | null } = { revision: -1, texts: null };
  private tab: Tab = "values";
  private mode: Mode = "value";
  private shown: Tab | null = null;

  constructor(private readonly app: App) {
    this.values = new Values(app);
    this.actions = div(
      "gg-line",
      iconButton("close", "Close the tensor", () => app.select(null), "Esc"),
    );
    this.element = h(
      "section",
      { class: "gg-inspector", "aria-label": "Tensor" },
      div("gg-head", this.heading, this.actions),
      this.stats,
      this.bar,
      this.panel,
    );
    app.on(["selection", "state"], () => void this.load());
    app.on(["box"], () => this.shown === "block" && void this.drawPanel());
  }

  private readonly load = latest(async () => {
    const { app } = this;
    const index = app.selection;
    if (index === null) return;
    const { revision } = app.state;
    const kind = app.kind(index);
    const name = app.structure.names[index];
    const facts = div(
      "gg-line",
      span("gg-pill gg-op", opLabel(kind)),
      h("code", {}, `${kind.type}  ne (${kind.ne.join(", ")})`),
    );
    fill(this.heading, h("b", { class: "gg-tensor-name", title: name }, name), facts);
    this.element.classList.toggle("gg-stale", index !== this.details?.index);
    try {
      const details = await app.ask("describe", { index });
      if (details.tokenAxis !== null && this.tokens.revision !== revision) {
        this.tokens = { revision, ...(await app.ask("tokens").catch(() => ({ texts: null }))) };
      }
      if (index !== app.selection) return;
      this.details = details;
      if (details.error !== null)
        facts.append(
          h(
            "span",
            { class: "gg-pill gg-error", title: "Error against the reference" },
            `NMSE ${short(details.error, 2)}`,
          ),
        );
      fill(this.stats, ...statistics(details));
      this.draw();
    } catch (error) {
      this.details = null;
      fill(this.stats);
      fill(this.bar);
      this.fail(error);
    }
    this.element.classList.remove("gg-stale");
    this.element.dataset.index = `${index}`;
  });

  private fail(error: unknown): void {
    fill(
      this.panel,
      h("div", { class: "gg-blank gg-bad", role: "alert" }, (error as Error).message),
    );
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
      this.draw();
    };
    const pickMode = (mode: string) => {
      this.mode = mode as Mode;
      void this.drawPanel();
    };
    const comparable = details.compared && (this.shown === "values" || this.shown === "histogram");
    keepingFocus(this.bar, () =>
      fill(
        this.bar,
        tabs("gg-tabs", choices, this.shown ?? "node", pickTab),
        comparable && menu("Show", MODES, this.mode, pickMode),
      ),
    );
    void this.drawPanel();
  }

  private readonly drawPanel = latest(async () => {
    const { app, details, shown, panel, values } = this;
    if (!details || details.index !== app.selection) return;
    const mode = details.compared ? this.mode : "value";
    if (shown === "values") {
      if (panel.firstChild !== values.element) fill(panel, values.element);
      return values.show({ details, mode, tokens: this.tokens.texts });
    }
    try {
      const content =
        shown === "node"
          ? nodePanel(app, details)
          : await (shown === "block"
              ? blockPanel(app, details)
              : histogramPanel(app, details, mode));
      keepingFocus(panel, () => fill(panel, content));
    } catch (error) {
      this.fail(error);
    }
  });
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
