/** The tensor being looked at, and how: what the heatmap and the grid have in common. */

import { tokenLabel } from "../format";
import type { Details, Mode, Plane } from "../types";

export interface Subject {
  details: Details;
  mode: Mode;
  plane: Plane;
  tokens: string[] | null;
}

export const requestFor = ({ details, mode, plane }: Subject) => ({
  index: details.index,
  mode,
  plane,
});

export function tokenAt({ details, tokens }: Subject, axis: number, index: number): string | null {
  const text =
    axis === details.tokenAxis && tokens?.length === details.shape[axis]
      ? tokens[index]
      : undefined;
  return text === undefined ? null : tokenLabel(text);
}

/** The four indices of an element of the plane. */
export function elementAt({ y, x, fixed }: Plane, row: number, column: number): number[] {
  return fixed.map((at, axis) => (axis === y ? row : axis === x ? column : Math.max(at, 0)));
}
