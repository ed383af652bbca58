/** The likeliest next tokens: for each token at one layer, and for one token through the layers. */

import type { App } from "../app";
import { div, h, span } from "../dom";
import { parse, short } from "../format";
import {
  areSeveral,
  layerChips,
  note,
  pager,
  percent,
  sideHeading,
  spelled,
  tokenCell,
} from "./parts";
import type { Candidate, Context, Predicted } from "./types";

export async function predictionsPanel(app: App, context: Context): Promise<HTMLElement> {
  const { offer, choose } = context;
  const { rows, paging, note: why } = await app.ask("predictions", { around: context.row });
  const chosen = rows.find(({ row }) => row === context.row) ?? rows.at(-1);
  const lens =
    chosen && (await app.ask("through_layers", { row: chosen.row }).catch((error: Error) => error));
  const through = lens instanceof Error ? undefined : lens;
  const parted = through?.rows.filter((row) => row.differs).map((row) => row.layer ?? -1);
  const several = areSeveral(rows.map((row) => row.token));
  const live = app.host.live;

  const byToken = table(
    rows.map((row) => ({
      ...row,
      label: tokenCell(row.token, several),
      chosen: row === chosen && rows.length > 1,
      pick: live && (() => choose({}, row.row)),
    })),
  );
  const byLayer =
    through &&
    through.rows.length > 1 &&
    table(
      through.rows.map((row) => ({
        ...row,
        label: span("gg-muted", row.layer === null ? "output" : `layer ${row.layer}`),
        chosen: row.layer === offer.layer,
        pick: live && (() => choose({ layer: row.layer }, chosen?.row)),
      })),
      through.rows.at(-1)?.best[0].id,
    );
  const source = offer.layer === null ? "as output" : `from layer ${offer.layer}, through the head`;
  return div(
    "gg-sheet",
    layerChips(context, true, parted),
    div(
      "gg-caption",
      h("b", {}, "Next token"),
      span("gg-muted gg-grow", source),
      pager(app, paging, (row) => choose({}, row)),
    ),
    note(why),
    rows.length
      ? div("gg-by-token", byToken)
      : note("This evaluation outputs no row. Its layers have predictions all the same."),
    byLayer &&
      div(
        "gg-caption",
        h("b", {}, "Through the layers"),
        span("gg-muted", "after"),
        tokenCell(through.token, several),
      ),
    note(
      lens instanceof Error ? lens.message : through?.note === why ? null : (through?.note ?? null),
    ),
    byLayer && div("gg-by-layer", byLayer),
  );
}

interface Row extends Predicted {
  label: HTMLElement;
  chosen: boolean;
  pick: false | (() => void);
}

/** `followed` is a token to point out wherever it stands. */
function table(rows: Row[], followed?: number | null): HTMLElement {
  const compared = rows.some((row) => row.theirs);
  const side = (list: Candidate[] | null) =>
    list
      ? div("gg-candidates", ...list.map((one) => candidate(one, one.id === followed)))
      : span("gg-muted", "none with this context");
  const line = ({ label, chosen, pick, best, theirs, differs, error }: Row) =>
    h(
      "div",
      {
        class: differs ? "gg-entry gg-differs" : "gg-entry",
        "aria-current": chosen,
        tabindex: pick && 0,
        onclick: pick,
        onkeydown: (event: KeyboardEvent) => event.key === "Enter" && pick && pick(),
      },
      label,
      side(best),
      compared && h("b", { title: differs && "The best tokens differ" }, differs && "≠"),
      compared && side(theirs),
      compared && span("gg-muted gg-figure", error !== null && short(error, 1)),
    );
  const heading = sideHeading(
    h("span", { class: "gg-figure", title: "Of the logits, about their mean" }, "NMSE"),
  );
  return div(
    compared ? "gg-entries gg-compared" : "gg-entries",
    compared && heading,
    ...rows.map(line),
  );
}

function candidate(one: Candidate, followed: boolean): HTMLElement {
  const share = parse(one.probability);
  const title = `${spelled(one)}: id ${one.id}, logit ${short(one.logit)}, probability ${short(share)}`;
  const element = h(
    "span",
    { class: followed ? "gg-candidate gg-followed" : "gg-candidate", title },
    span("gg-word", spelled(one)),
    span(Number.isNaN(share) ? "gg-bad" : "gg-muted", percent(share)),
  );
  element.style.setProperty("--gg-share", `${100 * (share || 0)}%`);
  return element;
}
