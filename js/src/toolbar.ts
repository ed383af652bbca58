/** The bar across the top: what is shown, which evaluation, search, filters and colours. */

import type { App } from "./app";
import { TITLES } from "./colouring";
import { button, div, fill, h, iconButton, keepingFocus, menu, span, textBox } from "./dom";
import { count, plural } from "./format";
import { search } from "./graph/search";

export function toolbar(app: App, root: HTMLElement): HTMLElement {
  const title = div("gg-title");
  const evaluations = div("gg-evaluations");
  const colours = div("gg-colours");
  const toggle = (role: "view" | "weight", text: string) => {
    const flip = () => {
      app.hidden[role] = !app.hidden[role];
      element.setAttribute("aria-pressed", `${!app.hidden[role]}`);
      app.emit("filter");
    };
    const hint = role === "view" ? "Show nodes that only view memory" : "Show weights";
    const element = button(text, flip, {
      class: "gg-button gg-toggle",
      "aria-pressed": "true",
      title: hint,
    });
    return element;
  };
  const fullScreen = () =>
    app.attempt(() =>
      root.matches(":fullscreen") ? document.exitFullscreen() : root.requestFullscreen(),
    );

  let shown = "";
  app.on(["state"], () => {
    const { state, structure } = app;
    const leaves = structure.names.length - structure.nodes;
    const size = structure.nodes
      ? `${plural(structure.nodes, "node")}, ${count(leaves)} ${leaves === 1 ? "leaf" : "leaves"}`
      : plural(leaves, "tensor");
    fill(title, h("b", { title: state.title }, state.title), span("gg-muted", size));
    // Rebuilding would close an open menu, or lose what is being typed.
    const controls = JSON.stringify([state.evaluation, state.colours, state.colour]);
    if (controls === shown) return;
    shown = controls;
    keepingFocus(evaluations, () => fill(evaluations, ...evaluationControls(app)));
    const options = state.colours.map((name): [string, string] => [name, TITLES[name]]);
    keepingFocus(colours, () =>
      fill(
        colours,
        menu("Colour by", options, state.colour, (name) => app.command("colour", { name })),
      ),
    );
  });
  const tools = div(
    "gg-tools",
    search(app, root),
    colours,
    toggle("view", "Views"),
    toggle("weight", "Weights"),
    iconButton("grow", "Full screen", fullScreen),
  );
  return div("gg-toolbar", title, evaluations, tools);
}

function evaluationControls(app: App): (HTMLElement | false)[] {
  const { evaluation } = app.state;
  if (!evaluation || evaluation.number === null) return [];
  const { number, count: total, warmup } = evaluation;
  const flag = warmup && span("gg-pill", "warm-up");
  const among = total > 1 && `of 0–${total - 1}`; // they are numbered as in Python
  if (!app.host.live) return [span("gg-muted", `evaluation ${number} `, among), flag];
  const go = (to: number) => app.command("evaluation", { number: to });
  const typed = (text: string) =>
    /^\d+$/.test(text.trim())
      ? go(Number(text))
      : app.report(`Evaluations are numbered from 0 to ${total - 1}.`);
  const previous = iconButton("left", "Previous evaluation", () => go(number - 1));
  const next = iconButton("right", "Next evaluation", () => go(number + 1));
  [previous.disabled, next.disabled] = [number === 0, number === total - 1];
  const box = textBox("Evaluation", typed, {
    value: number,
    size: `${total}`.length,
    inputmode: "numeric",
  });
  return [
    span("gg-muted", "evaluation"),
    previous,
    box,
    span("gg-muted", among || "only"),
    next,
    flag,
  ];
}
