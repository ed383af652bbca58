/** Search by name, number, op, type or function. Every word must match; `*` and `?` are wildcards in a name. */

import type { App } from "../app";
import { div, fill, h, hasFocus, icon, span } from "../dom";
import { count, opLabel, typeLabel } from "../format";
import type { Kind } from "../types";
import { nameSpan } from "./boxes";

const LISTED = 50;
const SHORTEST_ALIAS = 3;
const ALIASES = new Map(
  Object.entries({
    MUL_MAT: "matmul gemm gemv linear projection",
    MUL_MAT_ID: "matmul gemm gemv moe experts",
    OUT_PROD: "matmul outer",
    MUL: "multiply times",
    DIV: "divide",
    SUB: "subtract",
    SQR: "square",
    NORM: "layernorm layer_norm",
    FLASH_ATTN_EXT: "attention flashattention flash_attention sdpa",
    ROPE: "rotary",
    GET_ROWS: "gather lookup embedding index_select",
    SET_ROWS: "scatter",
    CPY: "copy cast",
    DUP: "copy clone",
    CONT: "contiguous copy",
    CONCAT: "concatenate",
    REPEAT: "broadcast tile",
    CLAMP: "clip",
    SILU: "swish",
    ARGSORT: "topk top_k",
    IM2COL: "convolution unfold",
    SSM_CONV: "convolution mamba",
    SSM_SCAN: "mamba",
    UPSCALE: "interpolate resize",
  }),
);

/** Matches a glob by moving only the last star, where a regular expression could take for ever. */
function globMatches(glob: string, text: string): boolean {
  let [g, t, star, resume] = [0, 0, -1, 0];
  while (t < text.length) {
    if (glob[g] === "*") [star, resume] = [g++, t];
    else if (glob[g] === "?" || glob[g] === text[t]) [g, t] = [g + 1, t + 1];
    else if (star >= 0) [g, t] = [star + 1, ++resume];
    else return false;
  }
  return /^\**$/.test(glob.slice(g));
}

/** A word finds an op with or without its underscores, or by what other libraries call it. */
function describes(word: string, kind: Kind): boolean {
  const op = opLabel(kind).toLowerCase();
  const spellings = `${op} ${op.replaceAll("_", "")} ${kind.type.toLowerCase()}`;
  const aliases = word.length < SHORTEST_ALIAS ? [] : (ALIASES.get(kind.op)?.split(" ") ?? []);
  return spellings.includes(word) || aliases.some((alias) => alias.startsWith(word));
}

/** A tensor's number comes first, then whole names, and last what only its function matches. */
export function find(app: App, query: string): number[] {
  const whole = query.trim().toLowerCase();
  if (!whole) return [];
  const { names, labels, kinds, kind, functions, function: builder } = app.structure;
  const [, marked, digits] = /^(#\s*|node\s*#?)?(\d+)$/.exec(whole) ?? [];
  const numbered = Number(digits) < names.length ? [Number(digits)] : [];
  if (marked) return numbered;
  const words = whole.split(/\s+/).map((word) => ({
    word,
    isGlob: /[*?]/.test(word),
    ofKind: kinds.map((k) => describes(word, k)),
    // A class's name, such as llm_graph_context, would match nearly everything.
    ofFunction: functions.map((name) =>
      (word.includes("::") ? name : name.replace(/.*::/, "")).toLowerCase().includes(word),
    ),
  }));
  const [exact, partial, built]: number[][] = [[], [], []];
  names.forEach((original, index) => {
    const [name, label] = [original.toLowerCase(), labels[index]?.toLowerCase()];
    const rest = words.filter(
      ({ word, isGlob, ofKind }) =>
        !name.includes(word) &&
        !label?.includes(word) &&
        !ofKind[kind[index]] &&
        !(isGlob && globMatches(word, name)),
    );
    if (index === numbered[0] || !rest.every(({ ofFunction }) => ofFunction[builder[index]]))
      return;
    const isWhole = name === whole || label === whole || words.some(({ word }) => word === name);
    (rest.length ? built : isWhole ? exact : partial).push(index);
  });
  return numbered.concat(exact, partial, built);
}

export function search(app: App, root: HTMLElement): HTMLElement {
  const input = h("input", {
    type: "text",
    role: "combobox",
    "aria-label": "Search",
    placeholder: "Name, op, type or #",
    spellcheck: "false",
  });
  const total = span("gg-muted gg-total");
  const list = h("div", {
    class: "gg-popover gg-results",
    role: "listbox",
    hidden: true,
    onmousedown: (event: Event) => event.preventDefault(),
  });
  let found: number[] = [];
  let active = 0;

  const show = (open: boolean) => {
    list.hidden = !open || !input.value.trim();
    input.setAttribute("aria-expanded", `${!list.hidden}`);
    const first = Math.floor(active / LISTED) * LISTED;
    const option = (index: number, i: number) =>
      h(
        "div",
        {
          role: "option",
          "aria-selected": `${first + i === active}`,
          onclick: () => go(first + i),
        },
        nameSpan(app, index),
        span("gg-muted gg-small", `#${index}`),
        span("gg-op", opLabel(app.kind(index))),
        span("gg-type", typeLabel(app.kind(index))),
      );
    fill(
      list,
      ...found.slice(first, first + LISTED).map(option),
      !found.length && div("gg-muted", "No tensor matches."),
    );
    const row = list.children[active - first];
    if (row instanceof HTMLElement) list.scrollTop = row.offsetTop - list.clientHeight / 2;
  };
  const go = (place: number) => {
    active = place;
    show(false);
    if (place in found) app.select(found[place]);
  };
  const update = () => {
    [found, active] = [find(app, input.value), 0];
    app.matches = new Set(found);
    total.textContent = input.value.trim() && count(found.length);
    app.emit("colours");
    show(hasFocus(input));
  };
  const by = (step: number) => (active + step + found.length) % (found.length || 1);

  input.addEventListener("input", update);
  input.addEventListener("focus", () => show(true));
  input.addEventListener("blur", () => show(false));
  input.addEventListener("keydown", (event) => {
    if (event.key === "Enter") go(list.hidden ? by(event.shiftKey ? -1 : 1) : active);
    else if (event.key === "ArrowDown" || event.key === "ArrowUp") {
      active = by(event.key === "ArrowDown" ? 1 : -1);
      show(true);
    } else if (event.key === "Escape") {
      input.value = "";
      update();
      root.querySelector<HTMLElement>(".gg-surface")?.focus({ preventScroll: true });
    } else return;
    event.preventDefault();
  });
  root.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target instanceof HTMLInputElement) return;
    event.preventDefault();
    input.focus();
    input.select();
  });
  app.on(["structure"], () => input.value && queueMicrotask(update));
  return div("gg-search", icon("search"), input, total, list);
}
