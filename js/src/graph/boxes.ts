/** The elements that stand for tensors and for folded groups, and their colours. */

import type { App } from "../app";
import { button, div, fill, h, icon, span } from "../dom";
import { clamp, groupLabel, opLabel, plural, typeLabel } from "../format";
import { css, ink } from "../palette";
import { type Kind, ROOT } from "../types";
import type { Item } from "./folding";
import type { Vertex } from "./layered";

const CHIP = 26;
const PER_ROW = 10;

const mark = (kind: Kind) => (kind.role === "param" ? "θ" : kind.gradient ? "∇" : "");

/** A tensor's name, or words for it if that says nothing. */
export const labelOf = ({ structure }: App, index: number) =>
  structure.labels[index] ?? structure.names[index];

/** Both, where they differ: Python knows a tensor only by its name or number. */
function fullName(app: App, index: number): string {
  const [name, label] = [app.structure.names[index], labelOf(app, index)];
  return label === name ? name : `${label} (${name.trim()})`;
}

export function nameSpan(app: App, index: number): HTMLElement {
  return span(
    `gg-name${index in app.structure.labels ? " gg-described" : ""}`,
    labelOf(app, index),
  );
}

export function sizeOf(app: App, { tensor, groups = [], stub }: Item): Vertex {
  if (tensor === undefined) {
    if (groups.length === 1) return { width: 220, height: 52 };
    const width = Math.max(220, Math.min(groups.length, PER_ROW) * chipWidth(app, groups) + 22);
    return { width, height: 58 + Math.ceil(groups.length / PER_ROW) * CHIP };
  }
  if (stub)
    return {
      width: Math.min(labelOf(app, tensor).length * 6 + 20, 200),
      height: 20,
      light: true,
    };
  const kind = app.kind(tensor);
  const first =
    labelOf(app, tensor).length * 6.9 + (mark(kind) ? 18 : 0) + (kind.op === "NONE" ? 40 : 46);
  const second = opLabel(kind).length * 6.9 + typeLabel(kind).length * 5.9 + 8;
  return {
    width: Math.round(clamp(Math.max(first, second) + 22, 110, 260)),
    height: 40,
    light: kind.op === "NONE",
  };
}

function chipWidth(app: App, groups: number[]): number {
  const { first } = app.structure.groups[groups[groups.length - 1]];
  return Math.max(CHIP, `${first}`.length * 7 + 10);
}

export function tensorBox(app: App, index: number): HTMLElement {
  const kind = app.kind(index);
  const builder = app.structure.functions[app.structure.function[index]];
  const role = kind.role === "param" ? "parameter" : kind.gradient ? "gradient" : "";
  return h(
    "div",
    {
      class: `gg-box gg-${kind.role}${kind.gradient ? " gg-gradient" : ""}`,
      role: "button",
      "data-index": index,
      title: [
        `#${index} ${fullName(app, index)}`,
        `${opLabel(kind)} ${typeLabel(kind)}${role && ` (${role})`}`,
        builder && `built by ${builder}`,
      ]
        .join("\n")
        .trim(),
      onclick: () => app.select(index),
    },
    div(
      "gg-line",
      mark(kind) && h("span", { class: "gg-mark", "aria-label": role }, mark(kind)),
      nameSpan(app, index),
      span("gg-badge"),
    ),
    div("gg-line gg-small", span("gg-op", opLabel(kind)), span("gg-type", typeLabel(kind))),
  );
}

export function stubBox(app: App, index: number): HTMLElement {
  const title = `${fullName(app, index)}, from outside`;
  return h(
    "div",
    { class: "gg-stub gg-name", title, onclick: () => app.select(index) },
    labelOf(app, index),
  );
}

export function stackBox(app: App, groups: number[], unfold: (group: number) => void): HTMLElement {
  const all = groups.map((g) => app.structure.groups[g]);
  const label = groupLabel({ ...all[0], last: all[all.length - 1].last });
  const single = groups.length === 1;
  const opener = (g: number) => ({
    "aria-label": `Open ${groupLabel(app.structure.groups[g])}`,
    "data-group": g,
  });
  const heading = div("gg-line", icon("right"), span("gg-name", label), span("gg-muted gg-size"));
  const head = button(heading, () => unfold(groups[0]), {
    class: "gg-stack-head",
    ...(single ? opener(groups[0]) : {}),
  });
  const chips = div(
    "gg-chips",
    ...groups.map((g, i) =>
      button(`${all[i].first}`, () => unfold(g), { class: "gg-chip", ...opener(g) }),
    ),
  );
  chips.style.gridTemplateColumns = `repeat(${Math.min(groups.length, PER_ROW)}, 1fr)`;
  const classes = all[0].title ? "gg-stack gg-part" : "gg-stack";
  const box = div(classes, head, !single && chips, div("gg-line gg-small gg-worst"));
  box.onclick = ({ target }) => {
    if (single && !(target as Element).closest("button")) unfold(groups[0]);
  };
  return box;
}

interface Summary {
  size: number;
  worst: number;
  /** Coloured by backend: its first node on each. */
  firsts: number[];
  flagged: boolean;
  matched: boolean;
  reached: boolean;
  selected: boolean;
}

function summarise(app: App): Summary[] {
  const { groups, parents, nodes } = app.structure;
  const { position } = app.state;
  const { name, numbers } = app.colouring;
  const flagged = new Set(app.state.flagged);
  const all = groups.map(
    (): Summary => ({
      size: 0,
      worst: -1,
      firsts: [],
      flagged: false,
      matched: false,
      reached: false,
      selected: false,
    }),
  );
  parents.forEach((parent, index) => {
    for (let g = parent; g !== ROOT; g = groups[g].parent) {
      const summary = all[g];
      summary.size += index < nodes || !nodes ? 1 : 0;
      summary.worst = app.colouring.worse(summary.worst, index);
      if (name === "backend" && index < nodes && !Number.isNaN(numbers[index])) {
        const isNew = summary.firsts.every((first) => numbers[first] !== numbers[index]);
        if (isNew) summary.firsts.push(index);
      }
      summary.flagged ||= flagged.has(index);
      summary.matched ||= app.matches.has(index);
      summary.reached ||= position === null || index <= position;
      summary.selected ||= index === app.selection;
    }
  });
  return all;
}

function tint(app: App, element: HTMLElement, index: number): void {
  const colour = index < 0 ? null : app.colouring.colour(index, app.palette);
  element.style.setProperty("--gg-tint", colour && css(colour));
  element.style.setProperty("--gg-ink", colour && ink(colour));
}

/** A group that spans backends gets a band in the colour of each. */
function band(app: App, element: HTMLElement, indices: number[]): void {
  const colours = indices.map((index) => app.colouring.colour(index, app.palette));
  const share = 100 / indices.length;
  const stops = colours.map((colour, i) => colour && `${css(colour)} 0 ${share * (i + 1)}%`);
  const bands = stops.length > 1 ? `linear-gradient(135deg, ${stops.join(", ")})` : null;
  element.style.setProperty("--gg-bands", bands);
}

function badge(app: App, index: number): string {
  const { colouring } = app;
  const x = colouring.numbers[index];
  return colouring.name === "op" || (colouring.name === "nonfinite" && !x)
    ? ""
    : colouring.label(x);
}

function classes(element: Element, states: Record<string, boolean>): void {
  for (const [name, on] of Object.entries(states)) element.classList.toggle(`gg-${name}`, on);
}

/** Brings colours, numbers and marks up to date, without moving anything. */
export function paint(app: App, boxes: Map<Item, HTMLElement>): void {
  const summaries = summarise(app);
  const { position, flagged } = app.state;
  const { nodes, groups: allGroups } = app.structure;
  for (const [{ tensor, groups = [], stub }, element] of boxes) {
    if (stub) continue;
    if (tensor !== undefined) {
      tint(app, element, tensor);
      fill(element.querySelector(".gg-badge") as Element, badge(app, tensor));
      classes(element, {
        selected: tensor === app.selection,
        flagged: flagged.includes(tensor),
        matched: app.matches.has(tensor),
        later: position !== null && tensor > position && tensor < nodes,
        current: tensor === position,
      });
      continue;
    }
    for (const chip of element.querySelectorAll<HTMLElement>("[data-group]")) {
      const group = Number(chip.dataset.group);
      const { worst, firsts, flagged, matched, reached, selected } = summaries[group];
      const face = groups.length > 1 ? chip : element;
      tint(app, face, firsts[0] ?? worst);
      band(app, face, firsts);
      classes(face, { flagged, matched, later: !reached, selected });
      chip.title =
        groupLabel(allGroups[group]) +
        (allGroups[group].function ? `\nbuilt by ${allGroups[group].function}` : "") +
        (firsts.length ? `\non ${firsts.map((index) => badge(app, index)).join(", ")}` : "") +
        (worst < 0 ? "" : `\nworst: ${labelOf(app, worst)} ${badge(app, worst)}`);
    }
    const size = groups.reduce((sum, g) => sum + summaries[g].size, 0);
    const worst = groups.reduce((found, g) => app.colouring.worse(found, summaries[g].worst), -1);
    fill(element.querySelector(".gg-size") as Element, plural(size, nodes ? "node" : "tensor"));
    const line = element.querySelector(".gg-worst") as HTMLElement;
    const single = allGroups[groups[0]].function || "Click to open";
    const hint = groups.length > 1 ? "Click a number to open it" : single;
    nameWorst(app, line, worst, hint);
    // Under the pointer or the keyboard's focus, one group's worst stands in for the stack's.
    for (const chip of element.querySelectorAll<HTMLElement>(".gg-chip")) {
      chip.onpointerenter = chip.onfocus = () =>
        nameWorst(app, line, summaries[Number(chip.dataset.group)].worst, hint);
      chip.onpointerleave = () => nameWorst(app, line, worst, hint);
    }
  }
}

function nameWorst(app: App, line: HTMLElement, worst: number, hint: string): void {
  tint(app, line, worst);
  const number = worst < 0 ? "" : badge(app, worst);
  const link =
    number && button(labelOf(app, worst), () => app.select(worst), { class: "gg-link gg-name" });
  fill(line, span("gg-muted", number ? "worst" : hint), link, span("gg-badge", number));
}
