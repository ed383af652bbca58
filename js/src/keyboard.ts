/** Which keys are the debugger's, and which the notebook's. */

import { focused, hasFocus } from "./dom";

/** Jupyter runs no shortcut for a key on an element with this. An ancestor's would come too late. */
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
  const passes = (event: KeyboardEvent) =>
    isNotebooks(event, focused(root) instanceof HTMLInputElement);
  // Notebook 7 captures keys on the document, so only the window hears a key before it does.
  let marked: Element | null = null;
  const mark = (event: KeyboardEvent) => {
    marked?.removeAttribute(SUPPRESS);
    marked = hasFocus(root) && !passes(event) ? focused(root) : null;
    marked?.setAttribute(SUPPRESS, "");
  };
  window.addEventListener("keydown", mark, { capture: true, signal });
  root.addEventListener("keydown", (event) => passes(event) || event.stopPropagation());
  root.addEventListener("click", ({ target }) => {
    const graph = (target as Element)
      .closest(".gg-left")
      ?.querySelector<HTMLElement>(".gg-surface");
    if (focused(root) === root) graph?.focus({ preventScroll: true });
  });
}
