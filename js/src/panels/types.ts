/** The shapes that ggnb/_widgets/panels sends. */

import type { Span, Wire } from "../types";

export type Name = "predictions" | "attention" | "experts" | "model";

/** What is open. A layer of null is the output. */
export interface Choice {
  name: Name | null;
  layer: number | null;
  head: number;
  /** Among a layer's attentions or routers. */
  part: number;
}

export interface Site {
  name: Name;
  layer: number;
  /** The one to open comes first. */
  nodes: number[];
}

export interface Offer extends Omit<Choice, "head"> {
  offered: Name[];
  layers: number[];
  sites: Site[];
  hasText: boolean;
}

/** `text` is null without a vocabulary, and `id` too where the token is not known. */
export interface Word {
  id: number | null;
  text: string | null;
}

export interface Token extends Word {
  position: number;
  sequence: number | null;
}

/** `before` and `after` are what to ask for to get the neighbouring pages. */
export interface Paging {
  start: number;
  stop: number;
  count: number;
  before: number | null;
  after: number | null;
}

export interface Candidate extends Word {
  logit: Wire;
  probability: Wire;
}

export interface Predicted {
  best: Candidate[];
  theirs: Candidate[] | null;
  differs: boolean;
  error: Wire | null;
}

export interface Routed {
  expert: number;
  weight: Wire;
}

export interface Maps {
  /** The large map, and then the small ones. */
  data: Float32Array;
  /** Queries and keys: in all, and those that the large map has. */
  lengths: number[];
  spans: Span[];
  queries: Token[];
  keys: Token[];
  head: number;
  /** Heads, rows and columns. */
  small: number[];
  notes: string[];
}

export interface Entry {
  id: number;
  text: string;
  piece: string;
  kind: string;
}

export interface Part {
  layer: number | null;
  parameters: number;
  types: [type: string, bytes: number][];
  weights: { index: number; name: string; type: string; ne: number[]; bytes: number }[];
  count: number;
}

export interface Model {
  summary: string;
  parts: Part[];
  keys: [string, string][];
  keyCount: number;
  templates: [name: string, text: string][];
  vocabulary: number;
  roles: (Entry & { role: string })[];
}

export interface PanelAnswers {
  panels: Offer;
  strip: {
    run: number;
    start: number;
    tokens: (Token & { evaluation: number | null; row: number | null })[];
    done: boolean;
    unread: number;
    parted: { place: number; rival: string }[];
    findings: { evaluation: number | null; title: string }[];
  };
  predictions: {
    rows: (Predicted & { row: number; token: Token })[];
    paging: Paging;
    note: string | null;
  };
  through_layers: {
    token: Token;
    rows: (Predicted & { layer: number | null })[];
    note: string | null;
  };
  experts: {
    rows: {
      row: number;
      token: Token;
      mine: Routed[];
      theirs: Routed[] | null;
      differs: boolean;
    }[];
    paging: Paging;
    note: string | null;
    /** For each expert, how many tokens it has. */
    load: number[];
    paired: number;
    /** The rows, and the layers, in which the reference chooses other experts. */
    differing: number[];
    marked: number[];
  };
  attention: Maps;
  model: Model;
  vocabulary: { tokens: Entry[]; paging: Paging };
  words: { texts: (string | null)[] };
}

/** What a panel is given. */
export interface Context {
  offer: Offer;
  /** The row in the batch of the token that the user last pointed at. */
  row: number | null;
  choose(change: Partial<Choice>, row?: number | null): void;
}
