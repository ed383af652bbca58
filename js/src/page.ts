/** The entry point of an offline page, which carries the answers that a kernel would give. */

import { type Held, heldAnswer } from "./panels/offline";
import { mount } from "./shell";
import type { Answers, Box, Details, Host, Span, State, Structure } from "./types";

/** What page.py writes. Each tile is a run of `numbers`, from `at`. */
interface Contents {
  structure: Structure;
  state: State;
  tokens: string[] | null;
  held: Held;
  metrics: Record<string, (number | string | null)[]>;
  findings: (number | null)[];
  tensors: {
    details: Details;
    tile?: { rows: Span; columns: Span; at: number; cells: number; wide: boolean };
    histogram?: Answers["histogram"];
    located?: Record<string, number[] | null>;
  }[];
}

interface Arguments {
  index: number;
  name: string;
  number: number;
  target: string;
  known?: string;
  evaluation?: number | null;
}

async function inflated(id: string): Promise<Response> {
  const text = atob(document.getElementById(id)?.textContent ?? "");
  const bytes = new Uint8Array(text.length).map((_, i) => text.charCodeAt(i));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

class Offline implements Host {
  readonly live = false;
  readonly gone = false;
  selection: number | null;
  box: Box | null = null;

  constructor(
    private readonly contents: Contents,
    private readonly numbers: Float32Array,
  ) {
    this.selection = contents.state.selected;
  }

  get revision() {
    return this.contents.state.revision;
  }

  choose(selection: number | null, box: Box | null): void {
    [this.selection, this.box] = [selection, box];
  }

  watch(): void {}

  async request(method: string, args: object): Promise<unknown> {
    const { index, name, number, target, known, evaluation } = args as Arguments;
    const { contents } = this;
    const { details, tile, histogram, located } = contents.tensors[index] ?? {};
    if (method === "view") {
      return { state: contents.state, structure: known ? null : contents.structure };
    }
    if (method === "metric") {
      return {
        data: Float64Array.from(contents.metrics[name], (x) => Number(x ?? "NaN")),
        next: null,
      };
    }
    if (method === "tokens") return { texts: contents.tokens };
    if (method === "describe") return details;
    if (method === "histogram" && histogram) return histogram;
    if (method === "locate" && located) return { at: located[target] ?? null };
    if (method === "tile" && tile) {
      const data = this.numbers.slice(tile.at, tile.at + tile.cells);
      return { ...tile, data: tile.wide ? new Float64Array(data.buffer) : data };
    }
    if (method === "colour") return this.change({ colour: name });
    const here = evaluation == null || evaluation === contents.state.evaluation?.number;
    if (method === "row" && here) return this.open(index, null);
    if (method === "finding" && contents.findings[number] !== null)
      return this.open(contents.findings[number], number);
    const held = heldAnswer(contents.held, method, args);
    if (held) return held;
    throw new Error("This page does not hold that. Open the file in a notebook to see all of it.");
  }

  private open(index: number | null, finding: number | null): void {
    this.choose(index, null);
    this.change({ finding });
  }

  private change(changes: Partial<State>): void {
    this.contents.state = { ...this.contents.state, ...changes, revision: this.revision + 1 };
  }
}

const contents: Contents = await (await inflated("contents")).json();
const numbers = new Float32Array(await (await inflated("numbers")).arrayBuffer());
mount(document.body, new Offline(contents, numbers), new AbortController().signal).classList.add(
  "gg-page",
);
