/** Search by name, op or type. Every word must match; `*` and `?` are wildcards in a name. */

import type { App } from "../app";
import { div, fill, h, hasFocus, icon, span } from "../dom";
import { count, opLabel, typeLabel } from "../format";

const LISTED = 50;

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

export function find(app: App, query: string): number[] {
  const whole = query.trim().toLowerCase();
  if (!whole) return [];
  const { names, kinds, kind } = app.structure;
  const described = kinds.map((k) => `${opLabel(k)} ${k.type}`.toLowerCase());
  const words = whole.split(/\s+/);
  const [exact, partial]: number[][] = [[], []];
  names.forEach((original, index) => {
    const name = original.toLowerCase();
    const has = (word: string) =>
      name.includes(word) ||
      described[kind[index]].includes(word) ||
      (/[*?]/.test(word) && globMatches(word, name));
    if (words.every(has)) (name === whole || words.includes(name) ? exact : partial).push(index);
  });
  return exact.concat(partial);
}

export function search(app: App, root: HTMLElement): HTMLElement {
  const input = h("input", {
    type: "text",
    role: "combobox",
    "aria-label": "Search",
    placeholder: "Name, op or type",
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
        span("gg-name", app.structure.names[index]),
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
