/** Puts the panes together. */

import { App } from "./app";
import { button, div, fill, h, icon, iconButton } from "./dom";
import { GraphPane } from "./graph/pane";
import { strip } from "./graph/strip";
import { paletteOf } from "./palette";
import { reportPane } from "./report";
import { Inspector } from "./tensor/inspector";
import { toolbar } from "./toolbar";
import type { Host } from "./types";

const PATIENCE_MS = 2500;
const WAITING = "Waiting for the kernel. If it has restarted, run this cell again.";

function isDark(): boolean {
  const { body, documentElement } = document;
  if (body.dataset.jpThemeLight) return body.dataset.jpThemeLight === "false";
  if (body.dataset.vscodeThemeKind) return !body.dataset.vscodeThemeKind.includes("light");
  const declared = documentElement.getAttribute("theme");
  return declared ? declared === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
}

/** Shows the debugger in `parent` until `signal` aborts. `picture` stands in while it loads. */
export function mount(
  parent: HTMLElement,
  host: Host,
  signal: AbortSignal,
  picture = "",
): HTMLElement {
  // Without the first attribute, JupyterLab takes the arrow keys and letters for itself.
  const root = h("div", { "data-lm-suppress-shortcuts": true, class: "ggnb", "aria-busy": "true" });
  const app = new App(host);
  parent.append(root);

  const retheme = () => {
    const theme = isDark() ? "dark" : "light";
    if (root.dataset.theme === theme) return;
    root.dataset.theme = theme;
    app.palette = paletteOf(theme === "dark");
    app.emit("theme");
  };
  const observer = new MutationObserver(retheme);
  for (const element of [document.body, document.documentElement])
    observer.observe(element, { attributes: true });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", retheme, { signal });
  retheme();

  const status = h("div", { class: "gg-waiting-text", role: "status" }, "Loading…");
  const image =
    picture &&
    h("img", { src: `data:image/png;base64,${picture}`, alt: "A picture of this display" });
  fill(root, div("gg-waiting", image, status));
  const timer = setTimeout(() => {
    status.textContent = WAITING;
  }, PATIENCE_MS);
  signal.addEventListener("abort", () => {
    observer.disconnect();
    app.stop();
  });
  app
    .start()
    .then(() => signal.aborted || assemble(root, app))
    .catch((error: Error) => fill(status, icon("alert"), error.message))
    .finally(() => clearTimeout(timer));
  return root;
}

function assemble(root: HTMLElement, app: App): void {
  const graph = new GraphPane(app);
  const inspector = new Inspector(app);
  const notes = div("gg-notes");
  const waiting = h("div", { class: "gg-late", role: "status" });
  const problem = h("div", { class: "gg-problem", role: "alert" });
  const body = div("gg-body", div("gg-left", graph.element, strip(app)), inspector.element);
  const unfold = button("Show in graph", () => app.showGraph(), {
    class: "gg-button gg-unfold",
  });
  inspector.actions.prepend(unfold);
  fill(
    root,
    div("gg-progress"),
    toolbar(app, root),
    notes,
    reportPane(app),
    body,
    waiting,
    problem,
  );

  root.addEventListener("pointerdown", ({ target }) => {
    for (const popover of root.querySelectorAll<HTMLDetailsElement>(".gg-float details")) {
      popover.open &&= popover.contains(target as Node);
    }
  });

  app.on(["state", "selection"], () => {
    if (app.single && app.selection === null) return app.showGraph();
    root.classList.toggle("gg-single", app.single);
    root.classList.toggle("gg-inspecting", app.selection !== null);
    root.classList.toggle("gg-empty", app.structure.names.length === 0);
    fill(notes, ...app.state.notes.map((note) => div("gg-note", icon("alert"), note)));
  });
  let timer = 0;
  app.on(["status"], () => {
    clearTimeout(timer);
    fill(waiting);
    if (app.pending) timer = setTimeout(() => fill(waiting, WAITING), 2 * PATIENCE_MS);
    root.setAttribute("aria-busy", `${app.pending > 0}`);
    if ((app.problem ?? "") === problem.textContent) return;
    const dismiss = iconButton("close", "Dismiss", () => app.report(null));
    fill(problem, ...(app.problem ? [icon("alert"), div("gg-grow", app.problem), dismiss] : []));
  });
  root.classList.add("gg-ready");
  app.emit("state", "structure", "selection", "colours", "status");
}
