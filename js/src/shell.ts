/** Puts the panes together. */

import { App } from "./app";
import { button, div, fill, h, icon, iconButton } from "./dom";
import { GraphPane } from "./graph/pane";
import { strip } from "./graph/strip";
import { shareKeyboard } from "./keyboard";
import { paletteOf } from "./palette";
import { Panels } from "./panels";
import { reportPane } from "./report";
import { Inspector } from "./tensor/inspector";
import { toolbar } from "./toolbar";
import { GONE, type Host, WAITING } from "./types";

const PATIENCE_MS = 1000;

function isDark(): boolean {
  const { body, documentElement } = document;
  if (body.dataset.jpThemeLight) return body.dataset.jpThemeLight === "false";
  if (body.dataset.vscodeThemeKind) return !body.dataset.vscodeThemeKind.includes("light");
  const declared = body.dataset.theme ?? documentElement.getAttribute("theme"); // marimo, Colab
  return declared ? declared === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
}

/** Shows the debugger in `parent` until `signal` aborts. `picture` stands in while it loads. */
export function mount(
  parent: HTMLElement,
  host: Host,
  signal: AbortSignal,
  picture = "",
): HTMLElement {
  const root = h("div", { class: "ggnb", "aria-busy": "true" });
  shareKeyboard(root, signal);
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
    status.textContent = `${WAITING} If it has restarted, run this cell again.`;
  }, 2 * PATIENCE_MS);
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
  const panels = new Panels(app, root);
  const notes = div("gg-notes");
  const gone = h("div", { class: "gg-gone", role: "status" });
  const notices = h("div", { class: "gg-notices", role: "status" });
  const waiting = h("div", { class: "gg-late", role: "status" });
  const problem = h("div", { class: "gg-problem", role: "alert" });
  const left = div("gg-left", graph.element, strip(app), panels.pane);
  const body = div("gg-body", left, inspector.element);
  const unfold = button("Show in graph", () => app.showGraph(), {
    class: "gg-button gg-unfold",
  });
  inspector.actions.prepend(panels.link, unfold);
  fill(
    root,
    div("gg-progress"),
    toolbar(app, root),
    gone,
    notes,
    reportPane(app),
    panels.bar,
    body,
    notices,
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
    fill(notices, ...app.state.notices.map((notice) => div("gg-note", icon("alert"), notice)));
  });
  let [timer, answered] = [0, 0];
  app.on(["status"], () => {
    // A long job answers now and then, so only silence counts as waiting.
    if (!app.pending || app.answered !== answered) {
      clearTimeout(timer);
      [timer, answered] = [0, app.answered];
      fill(waiting);
    }
    if (app.pending) timer ||= setTimeout(() => fill(waiting, WAITING), PATIENCE_MS);
    fill(gone, app.host.gone && div("gg-note", icon("alert"), GONE));
    root.setAttribute("aria-busy", `${app.pending > 0}`);
    if ((app.problem ?? "") === problem.textContent) return;
    const dismiss = iconButton("close", "Dismiss", () => app.report(null));
    fill(problem, ...(app.problem ? [icon("alert"), div("gg-grow", app.problem), dismiss] : []));
  });
  root.classList.add("gg-ready");
  app.emit("state", "structure", "selection", "colours", "status");
}
