/** The list of all keys. */

import type { App } from "../app";
import { div, h, icon } from "../dom";

const KEYS = [
  ["↑ ↓", "Go to a source or a consumer"],
  ["← →", "Go to the other sources or consumers"],
  ["/", "Search"],
  ["F", "Fit the graph"],
  ["X", "Fold all"],
  ["Esc", "Close the tensor"],
  ["Ctrl + wheel", "Zoom the graph or the heatmap"],
  ["Shift + drag", "Select part of a tensor"],
];
const LIVE_KEYS = [
  ["S B", "Step forward or back"],
  ["C R", "Continue, or run to the selection"],
];

export function help(app: App): HTMLElement {
  const rows = [...KEYS, ...(app.host.live ? LIVE_KEYS : [])].flatMap(([key, text]) => [
    h("kbd", {}, key),
    div("", text),
  ]);
  const summary = h(
    "summary",
    { class: "gg-button gg-square", "aria-label": "Keys", title: "Keys" },
    icon("help"),
  );
  return h("details", { class: "gg-help" }, summary, div("gg-popover", ...rows));
}
