/** The tabs that open a panel in place of the graph, and the run's text beside them. */

import type { App } from "../app";
import { button, div, fill, h, keepingFocus, latest, tabs } from "../dom";
import { AttentionPanel } from "./attention";
import { expertsPanel } from "./experts";
import { ModelPanel } from "./model";
import { layerChips, sitesIn } from "./parts";
import { predictionsPanel } from "./predictions";
import { RunText } from "./text";
import type { Choice, Context, Name, Offer } from "./types";

const TITLES: Record<Name, string> = {
  predictions: "Predictions",
  attention: "Attention",
  experts: "Experts",
  model: "Model",
};
const SCROLLING = ".gg-by-token, .gg-by-layer, .gg-small-maps";

export class Panels {
  private readonly tabs = div("gg-panel-tabs");
  private readonly text: RunText;
  /** Goes above the body. */
  readonly bar = div("gg-panel-bar", this.tabs);
  /** Lies over the graph. */
  readonly pane = h("section", { class: "gg-pane", hidden: true });
  /** Leads from the selected node to its panel. */
  readonly link = div("gg-line");
  private readonly draws: Record<Name, (context: Context) => Promise<HTMLElement>>;
  private offer: Offer | null = null;
  private change: Partial<Choice> = {};
  private row: number | null = null;
  /** The row of a token that was clicked, for when its evaluation has opened. */
  private pointed: number | null = null;
  private evaluation: number | null | undefined;
  private revision = -1;

  constructor(
    private readonly app: App,
    private readonly root: HTMLElement,
  ) {
    const [attention, model] = [new AttentionPanel(app), new ModelPanel(app)];
    this.draws = {
      predictions: (context) => predictionsPanel(app, context),
      attention: (context) => attention.draw(context),
      experts: (context) => expertsPanel(app, context),
      model: () => model.draw(),
    };
    this.text = new RunText(app, (row, elsewhere) => {
      if (elsewhere) this.pointed = row;
      else this.choose({}, row);
    });
    this.bar.append(this.text.element);
    this.bar.hidden = true;
    app.on(["state"], () => this.follow());
    app.on(["selection"], () => (this.offer ? this.drawLink() : this.follow()));
  }

  private follow(): void {
    const { state, single } = this.app;
    if (single || state.revision === this.revision) return;
    if (state.evaluation?.number !== this.evaluation) this.row = this.pointed;
    [this.revision, this.evaluation, this.pointed] = [
      state.revision,
      state.evaluation?.number,
      null,
    ];
    void this.app.attempt(async () => {
      await this.load();
      if (this.offer?.hasText) await this.text.load();
    });
  }

  private readonly choose = (change: Partial<Choice>, row = this.row): void => {
    this.change = { ...this.change, ...change };
    this.row = row;
    void this.app.attempt(this.load);
  };

  private readonly load = latest(async () => {
    const { app, pane, change } = this;
    this.change = {};
    const before = this.offer;
    const offer = await app.ask("panels", { change });
    this.offer = offer;
    this.drawBar(offer);
    this.drawLink();
    if (offer.name !== before?.name) fill(pane);
    if (!offer.name) return;
    pane.setAttribute("aria-label", TITLES[offer.name]);
    const context = { offer, row: this.row, choose: this.choose };
    pane.classList.add("gg-awaited");
    const content = await this.draws[offer.name](context).catch((error: Error) => {
      const why = h("div", { class: "gg-blank gg-muted", role: "alert" }, error.message);
      return div("gg-sheet", layerChips(context, offer.name === "predictions"), why);
    });
    pane.classList.remove("gg-awaited");
    if (content !== pane.firstChild) keepingFocus(pane, () => this.replace(content));
  });

  /** Keeps each list where it was scrolled to, as far as its current row stays in sight. */
  private replace(content: HTMLElement): void {
    const tops = [...this.pane.querySelectorAll(SCROLLING)].map((list) => list.scrollTop);
    fill(this.pane, content);
    this.pane.querySelectorAll(SCROLLING).forEach((list, i) => {
      list.scrollTop = tops[i] ?? 0;
      const row = list.querySelector("[aria-current]")?.getBoundingClientRect();
      const box = list.getBoundingClientRect();
      if (row && (row.top < box.top || row.bottom > box.bottom))
        list.scrollTop += row.bottom - box.bottom;
    });
  }

  private drawBar({ offered, name, hasText }: Offer): void {
    const names = [...new Set([...offered, ...(name ? [name] : [])])];
    const options = names.map((own): [string, string] => [own, TITLES[own]]);
    if (this.app.structure.names.length) options.unshift(["", "Graph"]);
    const pick = (own: string) => this.choose({ name: (own as Name) || null });
    keepingFocus(this.tabs, () =>
      fill(this.tabs, options.length > 1 && tabs("gg-tabs", options, name ?? "", pick)),
    );
    this.text.element.hidden = !hasText;
    this.bar.hidden = options.length < 2 && !hasText;
    this.pane.hidden = !name;
    this.root.classList.toggle("gg-paneled", !!name);
  }

  private drawLink() {
    const { offer, app } = this;
    const site = offer?.sites.find(({ nodes }) => nodes.includes(app.selection ?? -1));
    if (!offer || !site || !offer.offered.includes(site.name)) return fill(this.link);
    const { name, layer } = site;
    const part = sitesIn(offer.sites, name, layer).indexOf(site);
    const label = `Show ${name} of layer ${layer}`;
    const attributes = { class: "gg-button gg-outlined", title: label, "aria-label": label };
    const open = () => this.choose({ name, layer, part });
    keepingFocus(this.link, () => fill(this.link, button(TITLES[name], open, attributes)));
  }
}
