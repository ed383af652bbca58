/** Elements are only ever made here, from text nodes, so no name can become markup. */

type Child = Node | string | null | undefined | false;
type Attribute = string | number | boolean | null | undefined | ((event: never) => unknown);
type Attributes = Record<string, Attribute>;

function dress<E extends Element>(element: E, attributes: Attributes, children: Child[]): E {
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(key.slice(2), value as EventListener);
    else if (value != null && value !== false)
      element.setAttribute(key, value === true ? "" : `${value}`);
  }
  fill(element, ...children);
  return element;
}

export function fill(element: Element, ...children: Child[]): void {
  element.replaceChildren(...children.filter((child): child is Node | string => !!child));
}

export function h<K extends keyof HTMLElementTagNameMap>(
  tag: K,
  attributes: Attributes = {},
  ...children: Child[]
): HTMLElementTagNameMap[K] {
  return dress(document.createElement(tag), attributes, children);
}

export const div = (name: string, ...children: Child[]) => h("div", { class: name }, ...children);
export const span = (name: string, ...children: Child[]) => h("span", { class: name }, ...children);

export function svg(tag: string, attributes: Attributes = {}, ...children: Child[]): SVGElement {
  return dress(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const ICONS = {
  search: "M7 2.5a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9zM10.5 10.5 14 14",
  back: "M12 3.5v9L6 8zM3.5 3.5v9",
  step: "M4 3.5v9L10 8zM12.5 3.5v9",
  play: "M4.5 3v10L13 8z",
  pause: "M5.5 3.5v9M10.5 3.5v9",
  target: "M2 8h7M6.5 5l3 3-3 3M13 6.5a1.5 1.5 0 1 0 0 3 1.5 1.5 0 0 0 0-3z",
  stop: "M8 4a4 4 0 1 0 0 8 4 4 0 0 0 0-8z",
  reset: "M3 3v3.5h3.5M3.3 6.3A5 5 0 1 1 3.2 9.5",
  plus: "M8 3.5v9M3.5 8h9",
  minus: "M3.5 8h9",
  fit: "M2.5 6V2.5H6M10 2.5h3.5V6M13.5 10v3.5H10M6 13.5H2.5V10",
  fold: "M4.5 2.5 8 6l3.5-3.5M4.5 13.5 8 10l3.5 3.5",
  close: "M4 4l8 8M12 4l-8 8",
  left: "M10 3.5 5.5 8l4.5 4.5",
  right: "M6 3.5 10.5 8 6 12.5",
  down: "M3.5 6 8 10.5 12.5 6",
  copy: "M5.5 5.5h8v8h-8zM10.5 5.5v-3h-8v8h3",
  swap: "M2.5 5.5h10L10 3M13.5 10.5h-10L6 13",
  check: "M3 8.5 6.5 12 13 4.5",
  alert: "M8 2.5 14 13H2zM8 6.5v3M8 11.2v.1",
  help: "M5.7 6A2.3 2.3 0 1 1 8 8.3v1.4M8 12.4v.1",
  grow: "M9.5 2.5h4v4M13.5 2.5 9 7M6.5 13.5h-4v-4M2.5 13.5 7 9",
};
export type Icon = keyof typeof ICONS;

export function icon(name: Icon): SVGElement {
  const attributes = { class: "gg-icon", viewBox: "0 0 16 16", "aria-hidden": "true" };
  return svg("svg", attributes, svg("path", { d: ICONS[name] }));
}

export function button(text: Child, onclick: () => unknown, attributes: Attributes = {}) {
  return h("button", { type: "button", class: "gg-button", onclick, ...attributes }, text);
}

export function iconButton(name: Icon, label: string, onclick: () => unknown, key?: string) {
  const title = key ? `${label} (${key})` : label;
  return button(icon(name), onclick, { class: "gg-button gg-square", "aria-label": label, title });
}

/** A text box that calls `submit` on Enter. */
export function textBox(label: string, submit: (text: string) => unknown, more: Attributes = {}) {
  const input = h("input", { type: "text", "aria-label": label, spellcheck: "false", ...more });
  input.addEventListener("keydown", (event) => event.key === "Enter" && submit(input.value));
  return input;
}

export function menu(
  label: string,
  options: [string, string][],
  chosen: string,
  pick: (value: string) => unknown,
) {
  const select: HTMLSelectElement = h(
    "select",
    { "aria-label": label, title: label, onchange: () => pick(select.value) },
    ...options.map(([value, text]) => h("option", { value, selected: value === chosen }, text)),
  );
  return select;
}

/** A row of buttons of which one is chosen. */
export function tabs<T extends string>(
  name: string,
  options: [T, string][],
  chosen: T,
  pick: (value: T) => unknown,
) {
  const one = ([value, text]: [T, string]) =>
    button(text, () => pick(value), {
      role: "tab",
      title: text,
      "aria-selected": `${value === chosen}`,
    });
  return h("div", { class: name, role: "tablist" }, ...options.map(one));
}

/** What has the keyboard. `document.activeElement` would stop at a shadow root, as in marimo. */
export const focused = (near: Element): Element | null =>
  (near.getRootNode() as Document | ShadowRoot).activeElement ?? null;

export const hasFocus = (element: Element): boolean => element.contains(focused(element));

/** Rebuilds part of the page, and gives the keyboard back to the control that had it. */
export function keepingFocus(element: Element, rebuild: () => void): void {
  const name = (e: Element) => e.getAttribute("aria-label") ?? e.textContent;
  const before = focused(element);
  const had = before !== null && element.contains(before);
  rebuild();
  if (!had || focused(element) === before) return;
  const controls = [...element.querySelectorAll<HTMLElement>("button, input, select, [tabindex]")];
  const same = controls.find(
    (other) => name(other) === name(before) && !other.matches(":disabled"),
  );
  (same ?? element.closest<HTMLElement>(".ggnb"))?.focus({ preventScroll: true });
}

/** A canvas's width and height; while it is hidden, as during a change of theme, its last ones. */
export function extent(canvas: HTMLCanvasElement): number[] {
  const ratio = window.devicePixelRatio || 1;
  const { clientWidth, clientHeight, width, height } = canvas;
  return clientWidth ? [clientWidth, clientHeight] : [width / ratio, height / ratio];
}

/** Sizes a canvas to its box, clears it, and gives a context that counts in CSS pixels. */
export function context(canvas: HTMLCanvasElement): CanvasRenderingContext2D {
  const ratio = window.devicePixelRatio || 1;
  [canvas.width, canvas.height] = extent(canvas).map((size) =>
    Math.max(1, Math.round(size * ratio)),
  );
  const pen = canvas.getContext("2d") as CanvasRenderingContext2D;
  pen.scale(ratio, ratio);
  return pen;
}

export const themed = (element: Element, name: string) =>
  getComputedStyle(element).getPropertyValue(`--gg-${name}`);

/** Wraps `job` so that one run is under way at a time, and calls in between become one more. */
export function latest(job: () => Promise<void>): () => Promise<void> {
  let running: Promise<void> | null = null;
  let again = false;
  const loop = async () => {
    try {
      while (again) {
        again = false;
        await job();
      }
    } finally {
      running = null;
    }
  };
  return () => {
    again = true;
    running ??= loop();
    return running;
  };
}
