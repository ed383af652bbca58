/** Which keys are the debugger's, and which the notebook's. */

import { focused } from "./dom";

/** JupyterLab runs no shortcut for a key that is pressed within an element that has this. */
const SUPPRESS = "data-lm-suppress-shortcuts";
/** With Ctrl, these edit text here, but would select, move or change cells there. */
const EDITING = /^([acvxyz]|Arrow.*|Backspace|Delete|Home|End)$/i;

type Keys = Pick<KeyboardEvent, "key" | "ctrlKey" | "metaKey" | "shiftKey">;

export function isNotebooks({ key, ctrlKey, metaKey, shiftKey }: Keys, typing: boolean): boolean {
  if (ctrlKey || metaKey) return !EDITING.test(key);
  return shiftKey && key === "Enter" && !typing;
}

export function shareKeyboard(root: HTMLElement, signal: AbortSignal): void {
  // Otherwise a click on anything that cannot take the focus gives it to the cell, where X cuts.
  root.tabIndex = -1;
  root.toggleAttribute(SUPPRESS, true);
  const passes = (event: KeyboardEvent) =>
    isNotebooks(event, focused(root) instanceof HTMLInputElement);
  // JupyterLab listens on the document, so only the window hears a key before it does.
  window.addEventListener("keydown", (event) => root.toggleAttribute(SUPPRESS, !passes(event)), {
    capture: true,
    signal,
  });
  root.addEventListener("keydown", (event) => passes(event) || event.stopPropagation());
  root.addEventListener("click", ({ target }) => {
    const graph = (target as Element)
      .closest(".gg-left")
      ?.querySelector<HTMLElement>(".gg-surface");
    if (focused(root) === root) graph?.focus({ preventScroll: true });
  });
}
