/** The shapes that ggnb/_widgets sends. Axes are in NumPy's order, except in `ne` and `nb`. */

import type { PanelAnswers } from "./panels/types";

/** A number, or "NaN", "Infinity" or "-Infinity". */
export type Wire = number | string;
/** Start and stop on each of four axes. */
export type Box = [number, number][];
/** Start, stop and step. */
export type Span = [number, number, number];
export type Mode = "value" | "reference" | "difference";

export const ROOT = -1;
/** In place of an index on a hidden axis: pool over the whole axis. */
export const EVERY = -1;

export const WAITING = "Waiting for the kernel…";
export const GONE = "The kernel has restarted or stopped. Run this cell again.";

export interface Kind {
  op: string;
  type: string;
  ne: number[];
  role: "node" | "view" | "weight" | "input" | "param";
  backend: string | null;
  gradient: boolean;
  differentiated: boolean;
}

export interface Group {
  noun: string;
  first: number;
  last: number;
  parent: number;
  series: number;
  /** Of a layer's part, such as "attention", and what built it. Other groups have neither. */
  title: string;
  function: string;
}

export interface Structure {
  id: string;
  nodes: number;
  names: string[];
  /** For the tensors whose names say nothing. */
  labels: Record<number, string>;
  /** What built each tensor, as a place in `functions`. */
  function: number[];
  functions: string[];
  kind: number[];
  kinds: Kind[];
  sources: number[][];
  parents: number[];
  groups: Group[];
}

export interface Finding {
  index: number;
  title: string;
  places: string[];
  seen: string;
  built: string;
  fixes: string[];
}

export interface Table {
  title: string;
  count: number;
  columns: string[];
  rows: string[][];
  numeric: boolean[];
  indices: (number | null)[];
  evaluations: (number | null)[];
}

export interface Report {
  title: string;
  verdict: "ok" | "findings" | "incomplete";
  gaps: [missing: string, remedy: string][];
  checked: number;
  unchecked: number;
  count: number;
  findings: Finding[];
  notes: string[];
  tables: Table[];
  /** False for a profile, which looks for no faults. */
  judges: boolean;
}

export interface State {
  revision: number;
  title: string;
  notes: string[];
  /** On the edits, the reference and the breakpoints. */
  notices: string[];
  single: boolean;
  selected: number | null;
  evaluation: { number: number | null; count: number; warmup: boolean } | null;
  colour: string;
  colours: string[];
  position: number | null;
  breakpoints: string[];
  edits: number;
  report: Report | null;
  finding: number | null;
  flagged: number[];
}

export interface Plane {
  y: number;
  x: number;
  fixed: number[];
}

/** Whatever is not known is empty. */
export interface Origin {
  function: string;
  callers: string[];
  file: string;
  line: number;
  code: string;
}

export type Stats = Record<string, Wire>;

export interface Details {
  index: number;
  shape: number[];
  plane: Plane;
  nb: number[];
  offset: number;
  contiguous: boolean;
  block: number;
  integer: boolean;
  params: Record<string, string>;
  flags: string[];
  slots: (number | null)[];
  shares: { index: number; writes: boolean } | null;
  gradient: number | null;
  origin: Origin | null;
  place: string | null;
  opaque: string | null;
  seconds: number | null;
  missing: string | null;
  stats: Stats | null;
  corners: { indices: number[][]; values: string[]; sum: Wire | null } | null;
  compared: boolean;
  /** Between the two sides on display; and as a Report has it, which may be the node's own. */
  error: Wire | null;
  reported: Wire | null;
  tokenAxis: number | null;
  /** Where only the tokens that are output are left: their rows in the batch. */
  tokenRows: number[] | null;
  vocabularyAxis: number | null;
  python: string;
}

export interface Tile {
  rows: Span;
  columns: Span;
  data: Float32Array | Float64Array;
}

export interface Block {
  start: number;
  scales: string[];
  offsets: string[] | null;
  codes: string[];
  values: string[];
  bytes: string;
}

/** What each handler in handlers.py answers. */
export interface Answers extends PanelAnswers {
  view: { state: State; structure: Structure | null };
  metric: { data: Float64Array; next: number | null };
  describe: Details;
  tokens: { texts: string[] | null };
  tile: Tile;
  grid: { values: string[] };
  locate: { at: number[] | null };
  histogram: { low: Wire; high: Wire; counts: number[] };
  statistics: { stats: Stats };
  block: Block;
  resume: { stopped: boolean };
}

export type Command =
  | "colour"
  | "evaluation"
  | "refresh"
  | "finding"
  | "row"
  | "step"
  | "run_to"
  | "breakpoints"
  | "reset"
  | "edit_param"
  | "edit_value";

/** Where the data comes from: a kernel, or what an offline page carries. */
export interface Host {
  readonly live: boolean;
  /** The kernel that made this display has ended. */
  readonly gone: boolean;
  readonly revision: number;
  readonly selection: number | null;
  readonly box: Box | null;
  choose(selection: number | null, box: Box | null): void;
  request(method: string, args: object): Promise<unknown>;
  /** Calls `listener` when `gone`, `revision`, `selection` or `box` may have changed. */
  watch(listener: () => void): void;
}
