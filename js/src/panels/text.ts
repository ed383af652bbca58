/** The run as text: a line of tokens for each sequence. */

import type { App } from "../app";
import { button, div, fill, h, latest, span } from "../dom";
import { plural } from "../format";
import { described } from "./parts";
import type { PanelAnswers } from "./types";

type Answer = PanelAnswers["strip"];
type Token = Answer["tokens"][number];

export class RunText {
  private readonly lines = div("gg-sequences");
  private readonly more = div("gg-line");
  readonly element = h(
    "div",
    { class: "gg-text", "aria-label": "The run as text" },
    this.lines,
    this.more,
  );
  private run: number | null = null;
  private whole = false;
  private tokens: { token: Token; element: HTMLElement }[] = [];
  private sequences = new Map<number | null, HTMLElement>();
  private evaluations = new Map<number | null, HTMLElement[]>();
  private marked: HTMLElement[] = [];
  private revealed: HTMLElement | undefined;

  /** `point` hears of the clicked token's row, before its evaluation opens. */
  constructor(
    private readonly app: App,
    private readonly point: (row: number, elsewhere: boolean) => void,
  ) {
    this.lines.addEventListener("click", ({ target }) => this.open(target));
    this.lines.addEventListener("keydown", (event) => this.step(event));
  }

  readonly load = latest(async () => {
    for (let done = false; !done; ) {
      const { run: known, whole } = this;
      const answer = await this.app.ask("strip", { known, start: this.tokens.length, whole });
      if (answer.run !== this.run) this.clear(answer.run);
      for (const token of answer.tokens.slice(this.tokens.length - answer.start)) this.add(token);
      this.mark(answer);
      done = answer.done;
      const text = `${plural(answer.unread, "more evaluation")}…`;
      const rest = this.app.host.live && !whole && done;
      const parting = this.tokens[answer.parted[0]?.place]?.element;
      const go = () => {
        this.reveal(parting);
        this.open(parting);
      };
      fill(
        this.more,
        parting && button("Where they part", go, { class: "gg-link" }),
        answer.unread > 0 &&
          (rest
            ? button(text, () => this.readAll(), { class: "gg-link" })
            : span("gg-muted", text)),
      );
    }
  });

  private readAll(): void {
    this.whole = true;
    void this.app.attempt(this.load);
  }

  private clear(run: number): void {
    Object.assign(this, { run, whole: false, tokens: [], marked: [] });
    this.sequences.clear();
    this.evaluations.clear();
    fill(this.lines);
  }

  private add(token: Token): void {
    let line = this.sequences.get(token.sequence);
    if (!line) {
      // One that begins late goes on from the tokens of an earlier one.
      const title = `Sequence ${token.sequence}, from position ${token.position}`;
      const name = h(
        "span",
        { class: "gg-muted", title },
        `${token.sequence}${token.position ? " …" : ""}`,
      );
      line = h("div", {
        class: "gg-tokens",
        tabindex: this.app.host.live && 0,
        role: "group",
        "aria-label": title,
      });
      this.sequences.set(token.sequence, line);
      this.lines.append(div("gg-sequence", name, line));
    }
    const text = token.text ?? (token.id === null ? "?" : `<${token.id}>`);
    const element = h("span", { class: token.row === null && "gg-restored" }, text || "∅");
    element.title = titleOf(token);
    line.append(element);
    this.tokens.push({ token, element });
    if (token.row === null) return;
    if (!this.evaluations.has(token.evaluation)) this.evaluations.set(token.evaluation, []);
    this.evaluations.get(token.evaluation)?.push(element);
  }

  private mark({ findings, parted }: Answer): void {
    for (const element of this.marked) {
      element.classList.remove("gg-open", "gg-faulty", "gg-flag", "gg-parted");
      element.title = element.title.split("\n")[0];
    }
    this.marked = [];
    const add = (element: HTMLElement | undefined, name: string, remark?: string) => {
      if (!element) return;
      element.classList.add(name);
      if (remark) element.title += `\n${remark}`;
      this.marked.push(element);
    };
    const open = this.evaluations.get(this.app.state.evaluation?.number ?? null) ?? [];
    for (const element of open) add(element, "gg-open");
    for (const { evaluation, title } of findings) {
      const own = this.evaluations.get(evaluation) ?? [];
      for (const element of own) add(element, "gg-faulty", `Finding ${title}`);
      add(own[0], "gg-flag");
    }
    for (const { place, rival } of parted)
      add(
        this.tokens[place]?.element,
        "gg-parted",
        `The runs part here: the reference has ${rival}`,
      );
    if (open.at(-1) === this.revealed) return;
    this.revealed = open.at(-1);
    this.reveal(open.find((element) => element.matches(".gg-parted")) ?? this.revealed);
  }

  /** Scrolls the strip alone, and never the notebook. */
  private reveal(element: HTMLElement | undefined): void {
    if (!element) return;
    const [own, box] = [element, this.lines].map((one) => one.getBoundingClientRect());
    if (own.top < box.top || own.bottom > box.bottom) this.lines.scrollTop += own.top - box.top;
  }

  private open(element: EventTarget | null | undefined): void {
    const { app } = this;
    const token = this.tokens.find((entry) => entry.element === element)?.token;
    if (!token || token.row === null || !app.host.live) return;
    const number = token.evaluation;
    const elsewhere = number !== null && number !== app.state.evaluation?.number;
    this.point(token.row, elsewhere);
    if (elsewhere) void app.command("evaluation", { number });
  }

  /** The left and right keys go to a sequence's tokens before and after the open ones. */
  private step(event: KeyboardEvent): void {
    const line = event.target as HTMLElement;
    const open = [...line.querySelectorAll(".gg-open")];
    if (event.key === "ArrowLeft") this.open(open[0]?.previousElementSibling);
    else if (event.key !== "ArrowRight") return;
    else this.open(open.length ? open.at(-1)?.nextElementSibling : line.firstElementChild);
    event.preventDefault();
  }
}

function titleOf(token: Token): string {
  if (token.row === null) return `${described(token)}; restored, and computed in no evaluation`;
  return token.evaluation === null
    ? described(token)
    : `${described(token)}, in evaluation ${token.evaluation}`;
}
