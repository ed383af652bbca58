/** A model's file: its weights by layer, its keys, its tokenizer and its chat template. */

import type { App } from "../app";
import { button, div, fill, h, keepingFocus, latest, span, tabs, textBox } from "../dom";
import { count, plural, tokenLabel } from "../format";
import { CATEGORIES, css } from "../palette";
import { bytes, note, pager } from "./parts";
import type { Entry, Model, Part } from "./types";

type Tab = "Weights" | "Metadata" | "Tokenizer" | "Chat template";

export class ModelPanel {
  private tab: Tab | null = null;
  private shown: { text: string; element: HTMLElement } | null = null;

  constructor(private readonly app: App) {}

  async draw(): Promise<HTMLElement> {
    const model = await this.app.ask("model");
    // The same model keeps what was typed and unfolded.
    const text = JSON.stringify(model);
    if (text !== this.shown?.text) this.shown = { text, element: this.sheet(model) };
    return this.shown.element;
  }

  private sheet(model: Model): HTMLElement {
    const { app } = this;
    const pages: [Tab, number, () => HTMLElement][] = [
      ["Weights", model.parts.length, () => weights(app, model.parts)],
      ["Metadata", model.keys.length, () => metadata(model)],
      ["Tokenizer", model.vocabulary, () => tokenizer(app, model)],
      ["Chat template", model.templates.length, () => templates(model)],
    ];
    const offered = pages.filter(([, size]) => size);
    const element = div("gg-sheet");
    const show = (tab: Tab | null) => {
      const [name, , page] = offered.find(([own]) => own === tab) ?? offered[0];
      const options = offered.map(([own]): [Tab, string] => [own, own]);
      const top = div(
        "gg-caption",
        tabs("gg-tabs", options, name, show),
        span("gg-muted gg-summary", model.summary),
      );
      this.tab = tab;
      keepingFocus(element, () => fill(element, top, page()));
    };
    show(this.tab);
    return element;
  }
}

function weights(app: App, parts: Part[]): HTMLElement {
  const totals = new Map<string, number>();
  for (const [type, size] of parts.flatMap((part) => part.types))
    totals.set(type, (totals.get(type) ?? 0) + size);
  const types = [...totals].sort((a, b) => b[1] - a[1]).map(([type]) => type);
  const block = (type: string, name: string) => {
    const element = span(name);
    element.style.background = css(CATEGORIES[types.indexOf(type) % CATEGORIES.length]);
    return element;
  };
  const sizeOf = (part: Part) => part.types.reduce((sum, [, size]) => sum + size, 0);
  const largest = Math.max(1, ...parts.map(sizeOf));
  const weight = ({ index, name, type, ne, bytes: size }: Part["weights"][number]) =>
    div(
      "gg-sized",
      button(name, () => app.select(index), { class: "gg-link gg-name" }),
      span("gg-line", block(type, "gg-swatch"), type, span("gg-muted", ne.join(" × "))),
      span("gg-figure gg-muted", count(ne.reduce((a, b) => a * b, 1))),
      span("gg-figure", bytes(size)),
    );
  const row = (part: Part) => {
    const shares = part.types.map(([type, size]) => {
      const share = Object.assign(block(type, ""), { title: `${type}: ${bytes(size)}` });
      share.style.width = `${(100 * size) / largest}%`;
      return share;
    });
    const summary = h(
      "summary",
      { class: "gg-sized" },
      span("gg-name", part.layer === null ? part.weights[0].name : `layer ${part.layer}`),
      div("gg-shares", ...shares),
      span("gg-figure gg-muted", count(part.parameters)),
      span("gg-figure", bytes(sizeOf(part))),
    );
    const details = h("details", {}, summary);
    const rest =
      part.count > part.weights.length && `and ${count(part.count - part.weights.length)} more`;
    const unfold = () => details.append(...part.weights.map(weight), note(rest || null) || "");
    details.addEventListener("toggle", unfold, { once: true });
    return details;
  };
  const legend = types.map((type) =>
    span("gg-line", block(type, "gg-swatch"), type, span("gg-muted", bytes(totals.get(type) ?? 0))),
  );
  const heading = div(
    "gg-sized gg-columns",
    span(""),
    span(""),
    span("gg-figure", "parameters"),
    span("gg-figure", "size"),
  );
  return div(
    "gg-section",
    div("gg-caption", ...legend),
    div("gg-by-layer", heading, ...parts.map(row)),
  );
}

function metadata({ keys, keyCount }: Model): HTMLElement {
  const list = div("gg-by-layer");
  const total = span("gg-muted");
  const filter = () => {
    const words = box.value.toLowerCase().split(/\s+/);
    const found = keys.filter((entry) =>
      words.every((word) => entry.join(" ").toLowerCase().includes(word)),
    );
    fill(
      total,
      `${found.length < keyCount ? `${count(found.length)} of ` : ""}${plural(keyCount, "key")}`,
    );
    fill(list, ...found.map(([key, text]) => div("gg-pair", span("", key), h("code", {}, text))));
  };
  const box = textBox("Search the metadata", filter, {
    placeholder: "Search keys and values",
    oninput: filter,
  });
  filter();
  return div("gg-section", div("gg-caption", box, total), list);
}

function tokenizer(app: App, { roles, vocabulary }: Model): HTMLElement {
  const list = div("gg-by-layer");
  const paging = div("gg-line");
  const live = app.host.live;
  let start = 0;
  const entry = ({ id, text, piece, kind }: Entry) =>
    div(
      "gg-vocable",
      span("gg-figure gg-muted", `${id}`),
      span("", span("gg-word", tokenLabel(text))),
      h("code", { class: "gg-muted" }, piece),
      span("gg-muted", kind),
    );
  const load = latest(async () => {
    const answer = await app.ask("vocabulary", {
      query: box.value,
      special: special.checked,
      start,
    });
    const pages =
      pager(app, answer.paging, go) || span("gg-muted", plural(answer.paging.count, "token"));
    keepingFocus(paging, () => fill(paging, pages));
    const heading = ["id", "text", "in the file", "kind"].map((name, i) =>
      span(i ? "" : "gg-figure", name),
    );
    fill(list, div("gg-vocable gg-columns", ...heading), ...answer.tokens.map(entry));
    list.scrollTop = 0;
  });
  const go = (to: number) => {
    start = to;
    void app.attempt(load);
  };
  const search = () => go(0);
  const box = textBox("Search the vocabulary", search, {
    placeholder: "Search by text or id",
    oninput: search,
  });
  const special = h("input", { type: "checkbox", onchange: search });
  const controls = live
    ? [box, h("label", { class: "gg-grow" }, special, "special only")]
    : [
        span(
          "gg-muted gg-grow",
          `Of ${plural(vocabulary, "token")}, this page holds the special ones.`,
        ),
      ];
  const role = ({ role: name, id, text }: Model["roles"][number]) =>
    span("gg-line", h("b", {}, name), span("gg-word", tokenLabel(text)), span("gg-muted", `${id}`));
  search();
  return div(
    "gg-section",
    div("gg-caption", ...roles.map(role)),
    div("gg-caption", ...controls, paging),
    list,
  );
}

function templates(model: Model): HTMLElement {
  const one = ([name, text]: [string, string]) =>
    div("gg-template", model.templates.length > 1 && h("b", {}, name), h("code", {}, text));
  return div("gg-by-layer", ...model.templates.map(one));
}
