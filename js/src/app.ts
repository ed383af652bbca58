/** The state that all panes share, kept in step with the host. */

import { Colouring } from "./colouring";
import { latest } from "./dom";
import { type Palette, paletteOf } from "./palette";
import {
  type Answers,
  type Box,
  type Command,
  GONE,
  type Host,
  type Kind,
  type State,
  type Structure,
} from "./types";

type Topic =
  | "structure"
  | "state"
  | "selection"
  | "reveal"
  | "box"
  | "colours"
  | "filter"
  | "labels"
  | "theme"
  | "status";

export class App {
  // `start` sets these three before any pane is made.
  structure!: Structure;
  state!: State;
  colouring!: Colouring;
  consumers: number[][] = [];
  selection: number | null = null;
  box: Box | null = null;
  palette: Palette = paletteOf(false);
  hidden = { view: false, weight: false };
  /** Only the tensor is on screen, so the other tensors are not read. */
  single = false;
  matches = new Set<number>();
  /** How many requests are unanswered and answered, and the last failure. */
  pending = 0;
  answered = 0;
  problem: string | null = null;

  private readonly listeners = new Map<Topic, (() => void)[]>();
  private readonly observers: ResizeObserver[] = [];

  constructor(readonly host: Host) {}

  async start(): Promise<void> {
    await this.sync();
    this.host.watch(() => {
      this.emit("status");
      void this.attempt(this.sync);
    });
    await this.sync();
  }

  stop(): void {
    this.listeners.clear();
    for (const observer of this.observers) observer.disconnect();
  }

  on(topics: Topic[], listener: () => void): void {
    for (const topic of topics)
      this.listeners.set(topic, [...(this.listeners.get(topic) ?? []), listener]);
  }

  emit(...topics: Topic[]): void {
    for (const listener of new Set(topics.flatMap((topic) => this.listeners.get(topic) ?? [])))
      listener();
  }

  onResize(element: Element, listener: () => void): void {
    const observer = new ResizeObserver(() => element.clientWidth > 0 && listener());
    observer.observe(element);
    this.observers.push(observer);
  }

  kind(index: number): Kind {
    return this.structure.kinds[this.structure.kind[index]];
  }

  isHidden(index: number): boolean {
    const role = this.kind(index).role;
    return index !== this.selection && (role === "view" || role === "weight") && this.hidden[role];
  }

  showGraph(): void {
    this.single = false;
    this.emit("selection");
    void this.attempt(this.measure);
  }

  select(index: number | null): void {
    if (index !== this.selection) this.choose(index, null);
  }

  choose(index: number | null, box: Box | null): void {
    this.host.choose(index, box);
    this.emit(...this.adopt());
  }

  async ask<M extends keyof Answers>(method: M, args: object = {}): Promise<Answers[M]> {
    return (await this.send(method, args)) as Answers[M];
  }

  /** Has the host change something, and shows the result or the failure. */
  command(method: Command, args: object = {}): Promise<void> {
    this.report(null);
    return this.attempt(() => this.send(method, args).finally(this.sync));
  }

  async attempt(job: () => Promise<unknown>): Promise<void> {
    try {
      await job();
    } catch (error) {
      this.report(error instanceof Error ? error.message : `${error}`);
    }
  }

  report(problem: string | null): void {
    this.problem = problem === GONE ? null : problem; // the shell says that, for as long as it holds
    this.emit("status");
  }

  private async send(method: string, args: object): Promise<unknown> {
    this.pending++;
    this.emit("status");
    try {
      return await this.host.request(method, args);
    } finally {
      this.pending--;
      this.answered++;
      this.emit("status");
    }
  }

  readonly sync = latest(async () => {
    const topics: Topic[] = [];
    if (!this.state || this.state.revision < this.host.revision) {
      const { state, structure } = await this.ask("view", { known: this.structure?.id });
      if (structure) {
        this.structure = structure;
        this.consumers = structure.sources.map(() => []);
        structure.sources.forEach((own, index) => {
          for (const source of own) this.consumers[source].push(index);
        });
        this.matches = new Set();
        topics.push("structure");
      }
      if (state.single !== this.state?.single) this.single = state.single;
      this.state = state;
      // Until the new numbers come, the old ones flicker less than none.
      if (structure || this.colouring.name !== state.colour) {
        this.colouring = new Colouring(state.colour, this.structure);
      }
      topics.push("state", "colours");
      void this.attempt(this.measure);
    }
    this.emit(...topics, ...this.adopt());
  });

  private adopt(): Topic[] {
    const { selection: chosen, box } = this.host;
    const selection = chosen !== null && chosen < this.structure.names.length ? chosen : null;
    const topics: Topic[] = [];
    if (selection !== this.selection) topics.push("selection");
    if (`${box}` !== `${this.box}`) topics.push("box");
    [this.selection, this.box] = [selection, box];
    return topics;
  }

  private readonly measure = latest(async () => {
    const { state, structure } = this;
    const colouring = new Colouring(state.colour, structure);
    let start: number | null = colouring.categories || this.single ? null : 0;
    while (start !== null) {
      const reply: Answers["metric"] = await this.ask("metric", { name: state.colour, start });
      if (structure !== this.structure || state.colour !== this.state.colour) return;
      if (state.revision < this.host.revision && start + reply.data.length > structure.names.length)
        return;
      colouring.add(start, reply.data);
      this.colouring = colouring;
      this.emit("colours");
      start = state === this.state ? reply.next : null;
    }
  });
}
