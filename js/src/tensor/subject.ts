/** The tensor being looked at, and how: what the heatmap and the grid have in common. */

import { tokenLabel } from "../format";
import type { Words } from "../panels/words";
import type { Details, Mode, Plane } from "../types";

export interface Subject {
  details: Details;
  mode: Mode;
  plane: Plane;
  tokens: string[] | null;
  words: Words;
}

export const requestFor = ({ details, mode, plane }: Subject) => ({
  index: details.index,
  mode,
  plane,
});

/** The text of a token of the batch, or of the vocabulary, if the axis goes by those. */
export function tokenAt(subject: Subject, axis: number, index: number): string | null {
  const { details, tokens, words } = subject;
  const { tokenAxis, tokenRows, vocabularyAxis, shape } = details;
  const isBatch = axis === tokenAxis && (tokenRows ?? tokens)?.length === shape[axis];
  const own = isBatch ? tokens?.[tokenRows?.[index] ?? index] : null;
  const text = axis === vocabularyAxis ? words.text(index) : own;
  return text == null ? null : tokenLabel(text);
}

/** The four indices of an element of the plane. */
export function elementAt({ y, x, fixed }: Plane, row: number, column: number): number[] {
  return fixed.map((at, axis) => (axis === y ? row : axis === x ? column : Math.max(at, 0)));
}
