/** The pieces that the panels share. */

import type { App } from "../app";
import { button, div, h, iconButton, menu, span } from "../dom";
import { count, parse, tokenLabel } from "../format";
import type { Wire } from "../types";
import type { Context, Paging, Site, Token, Word } from "./types";

export const spelled = ({ id, text }: Word) =>
  text === null ? (id === null ? "?" : `<${id}>`) : tokenLabel(text);

export function percent(wire: Wire): string {
  const x = 100 * parse(wire);
  if (Number.isNaN(x)) return "NaN";
  return x > 0 && x < 0.05 ? "<0.1%" : `${x.toFixed(x >= 9.95 || !x ? 0 : 1)}%`;
}

export function bytes(size: number): string {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), 4);
  return power ? `${(size / 1024 ** power).toFixed(1)} ${" KMGT"[power]}iB` : `${size} B`;
}

export const areSeveral = (tokens: Token[]) =>
  new Set(tokens.map((token) => token.sequence).filter((own) => own !== null)).size > 1;

export const place = (token: Token, several: boolean) =>
  several ? `${token.sequence ?? "?"}:${token.position}` : `${token.position}`;

export function described(token: Token): string {
  if (token.id === null) return `An unknown token, number ${token.position}`;
  const sequence = token.sequence === null ? "" : ` of sequence ${token.sequence}`;
  return `${spelled(token)}: id ${token.id}, at position ${token.position}${sequence}`;
}

export const tokenCell = (token: Token, several = false) =>
  h(
    "span",
    { class: "gg-placed", title: described(token) },
    span("gg-muted", place(token, several)),
    span("gg-word", spelled(token)),
  );

export const note = (text: string | null) => !!text && div("gg-aside", text);

export function pager(app: App, paging: Paging, go: (to: number) => void): HTMLElement | false {
  const { start, stop, before, after } = paging;
  if (before === null && after === null) return false;
  const turn = (side: "left" | "right", label: string, to: number | null) =>
    app.host.live &&
    Object.assign(
      iconButton(side, label, () => to !== null && go(to)),
      { disabled: to === null },
    );
  const text = `${count(start + 1)}–${count(stop)} of ${count(paging.count)}`;
  return div(
    "gg-line",
    turn("left", "Previous page", before),
    span("gg-muted", text),
    turn("right", "Next page", after),
  );
}

/** A button for each layer, and if `output` for the model's output. Arrow keys go through them. */
export function layerChips({ offer, choose }: Context, output = false, marked: number[] = []) {
  const layers = [...offer.layers, ...(output ? [null] : [])];
  const chip = (layer: number | null) =>
    button(`${layer ?? "output"}`, () => choose({ layer, part: 0 }), {
      class: layer !== null && marked.includes(layer) ? "gg-pick gg-differs" : "gg-pick",
      "aria-label": layer === null ? "The output" : `Layer ${layer}`,
      "aria-pressed": `${layer === offer.layer}`,
      tabindex: layer === offer.layer ? 0 : -1,
    });
  const chips = layers.map(chip);
  const attributes = { class: "gg-picks", role: "group", onkeydown: arrows(chips) };
  return offer.layers.length > 0 && h("div", attributes, span("gg-muted", "layer"), ...chips);
}

/** Lets the left and right keys press a button's neighbours. */
export const arrows = (buttons: HTMLElement[]) => (event: KeyboardEvent) => {
  const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!by) return;
  event.preventDefault();
  const next = buttons[buttons.indexOf(event.target as HTMLElement) + by];
  next?.focus();
  next?.click();
};

export const sitesIn = (sites: Site[], name: string | null, layer: number | null) =>
  sites.filter((site) => site.name === name && site.layer === layer);

/** Chooses among a layer's attentions or routers, and opens the node. */
export function siteTools(app: App, { offer, choose }: Context): (HTMLElement | false)[] {
  const own = sitesIn(offer.sites, offer.name, offer.layer).map((site) => site.nodes[0]);
  const part = Math.min(offer.part, own.length - 1);
  const options = own.map((node, i): [string, string] => [`${i}`, app.structure.names[node]]);
  const open = () => {
    app.select(own[part]);
    choose({ name: null });
  };
  return [
    own.length > 1 && menu("Node", options, `${part}`, (i) => choose({ part: Number(i) })),
    button("Open node", open, { class: "gg-button gg-outlined" }),
  ];
}

/** Over rows that have this run beside the reference. */
export function sideHeading(...more: HTMLElement[]): HTMLElement {
  const titles = ["", "this run", "", "reference"].map((title) => span("", title));
  return div("gg-entry gg-columns", ...titles, ...more);
}
