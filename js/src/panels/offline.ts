/** The panels' answers in a page without a kernel. */

import type { Choice, PanelAnswers } from "./types";

export type Held = Partial<PanelAnswers> & Pick<PanelAnswers, "panels">;

/** Undefined for what the page does not hold. */
export function heldAnswer(held: Held, method: string, args: object): unknown {
  const { change, ids } = args as { change?: Partial<Choice>; ids?: number[] };
  if (method === "panels") held.panels = { ...held.panels, ...change };
  if (method !== "words") return held[method as keyof Held];
  const best = held.predictions?.rows.flatMap((row) => row.best) ?? [];
  return { texts: ids?.map((id) => best.find((one) => one.id === id)?.text ?? null) };
}
