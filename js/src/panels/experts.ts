/** Which token went to which expert, with what weight, beside the reference's choice. */

import type { App } from "../app";
import { button, div, h, span } from "../dom";
import { count, parse, plural, short } from "../format";
import { CATEGORIES, css } from "../palette";
import { areSeveral, layerChips, note, pager, sideHeading, siteTools, tokenCell } from "./parts";
import type { Context, PanelAnswers, Routed } from "./types";

/** With more experts than this, the bars of their load go without numbers. */
const MOST_NUMBERED = 32;

function tinted(element: HTMLElement, expert: number): HTMLElement {
  element.style.setProperty(
    "--gg-tint",
    css(CATEGORIES.at(expert % CATEGORIES.length) ?? CATEGORIES[0]),
  );
  return element;
}

export async function expertsPanel(app: App, context: Context): Promise<HTMLElement> {
  const answer = await app.ask("experts", { around: context.row });
  const { rows, paging, load, paired, differing } = answer;
  const several = areSeveral(rows.map((row) => row.token));
  const line = ({ row, token, mine, theirs, differs }: PanelAnswers["experts"]["rows"][number]) =>
    h(
      "div",
      { class: differs ? "gg-entry gg-differs" : "gg-entry", "aria-current": row === context.row },
      tokenCell(token, several),
      bar(mine, theirs),
      paired > 0 && h("b", { title: differs && "The experts differ" }, differs && "≠"),
      paired > 0 && (theirs ? bar(theirs, mine) : span("gg-muted", "none with this context")),
    );
  const heading = sideHeading();
  const next = differing.find((row) => row > (context.row ?? -1)) ?? differing[0];
  const verdict = differing.length
    ? button(
        `${count(differing.length)} of ${plural(paired, "token")} routed otherwise`,
        () => context.choose({}, next),
        { class: "gg-button gg-bad", title: "Go to the next of them" },
      )
    : span("gg-good", "the same experts as the reference");
  return div(
    "gg-sheet",
    layerChips(context, false, answer.marked),
    div(
      "gg-caption",
      h("b", {}, `Layer ${context.offer.layer}`),
      span(
        "gg-muted gg-grow",
        `${rows[0].mine.length} of ${plural(load.length, "expert")} for each token`,
      ),
      paired > 0 && verdict,
      pager(app, paging, (row) => context.choose({}, row)),
      ...siteTools(app, context),
    ),
    note(answer.note),
    div(
      "gg-by-layer",
      div(
        paired ? "gg-entries gg-compared gg-routes" : "gg-entries",
        paired > 0 && heading,
        ...rows.map(line),
      ),
    ),
    div("gg-caption", h("b", {}, "Tokens for each expert")),
    loadChart(load),
  );
}

/** Each expert is as wide as its weight. Those that `other` lacks are ringed. */
function bar(choice: Routed[], other: Routed[] | null): HTMLElement {
  const total = choice.reduce((sum, { weight }) => sum + Math.abs(parse(weight)), 0);
  const segment = ({ expert, weight }: Routed) => {
    const odd = other?.every((one) => one.expert !== expert);
    const element = h(
      "span",
      {
        class: odd ? "gg-expert gg-lacking" : "gg-expert",
        title: `Expert ${expert}, weight ${short(weight)}`,
      },
      h("b", {}, `${expert}`),
      span("", `× ${short(weight, 3)}`),
    );
    element.style.flexGrow = `${(100 * Math.abs(parse(weight))) / total || 1}`;
    return tinted(element, expert);
  };
  return div("gg-route", ...choice.map(segment));
}

function loadChart(load: number[]): HTMLElement {
  const most = Math.max(1, ...load);
  const column = (tokens: number, expert: number) => {
    const filled = tinted(span("gg-filled"), expert);
    filled.style.height = `${(32 * tokens) / most}px`;
    const numbered = load.length <= MOST_NUMBERED;
    const title = `Expert ${expert}: ${plural(tokens, "token")}`;
    return h(
      "div",
      { title },
      numbered && tokens > 0 && span("gg-muted", `${tokens}`),
      filled,
      numbered && h("b", {}, `${expert}`),
    );
  };
  return div("gg-load", ...load.map(column));
}
