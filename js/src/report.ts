/** A Report as tables whose rows select their node. */

import type { App } from "./app";
import { div, fill, h, icon, keepingFocus, span, tabs } from "./dom";
import { count, plural } from "./format";
import type { Report, Table } from "./types";

export function reportPane(app: App): HTMLElement {
  const element = div("gg-report");
  const rows = div("gg-report-rows");
  let tab = "findings";
  let shown = "";

  const draw = () => {
    const { report } = app.state;
    if (!report) return fill(element);
    element.classList.toggle("gg-tables", !report.judges);
    const choices: [string, string][] = [
      ...(report.count ? [["findings", "Findings"] as [string, string]] : []),
      ...report.tables.map((table, i): [string, string] => [`${i}`, table.title]),
    ];
    const notesAt = report.judges ? Number(report.count > 0) : choices.length;
    if (report.notes.length) choices.splice(notesAt, 0, ["notes", "Notes"]);
    if (!choices.some(([key]) => key === tab)) tab = choices[0]?.[0] ?? "";
    const pick = (key: string) => {
      tab = key;
      keepingFocus(element, draw);
    };
    if (tab === "findings")
      fill(rows, findings(app, report), more(report.count, report.findings.length));
    else if (tab === "notes") fill(rows, ...report.notes.map((note) => h("p", {}, note)));
    else if (tab) fill(rows, ...table(app, report.tables[Number(tab)]));
    fill(
      element,
      div("gg-report-head", verdict(report), tabs("gg-tabs", choices, tab, pick)),
      ...report.gaps.map(gap),
      tab && rows,
    );
    mark();
  };
  const mark = () => {
    const { finding, report } = app.state;
    const open = finding !== null && report?.findings[finding]?.index === app.selection;
    for (const row of rows.querySelectorAll<HTMLElement>("tr[tabindex]")) {
      const { number, index, evaluation } = row.dataset;
      const here = !evaluation || Number(evaluation) === app.state.evaluation?.number;
      row.setAttribute(
        "aria-selected",
        `${number ? open && Number(number) === finding : here && Number(index) === app.selection}`,
      );
    }
  };
  app.on(["state", "selection"], () => {
    const report = JSON.stringify(app.state.report);
    if (report === shown) return mark();
    shown = report;
    draw();
  });
  return element;
}

function verdict(report: Report): HTMLElement {
  if (!report.judges && report.verdict === "ok")
    return div("gg-verdict", span("", "Time"), span("gg-muted", report.title));
  const [style, text] = {
    ok: ["gg-good", "No findings"],
    findings: ["gg-bad", plural(report.count, "finding")],
    incomplete: ["gg-warn", "Incomplete"],
  }[report.verdict];
  const totals = `${report.title} · ${count(report.checked)} checked, ${count(report.unchecked)} unchecked`;
  return div(
    "gg-verdict",
    span(style, icon(report.verdict === "ok" ? "check" : "alert"), text),
    h("span", { class: "gg-muted", title: totals }, totals),
  );
}

/** What is missing stays in sight, whichever tab is open. */
const gap = ([missing, remedy]: [string, string]) =>
  h("p", { class: "gg-gap" }, h("b", {}, `Incomplete: ${missing}.`), ` ${remedy}`);

/** Opens a row's node. If that is open already, it may be folded away or out of sight. */
async function go(app: App, method: "finding" | "row", args: object): Promise<void> {
  await app.command(method, args);
  app.emit("selection", "reveal");
}

function row(
  data: Record<string, number | null>,
  open: () => unknown,
  ...cells: HTMLElement[]
): HTMLElement {
  const onkeydown = (event: KeyboardEvent) => {
    const other = {
      ArrowDown: element.nextElementSibling,
      ArrowUp: element.previousElementSibling,
    }[event.key];
    if (other instanceof HTMLElement) other.focus();
    else if (event.key === "Enter" || event.key === " ") open();
    else return;
    event.preventDefault();
  };
  const element = h("tr", { tabindex: 0, onclick: open, onkeydown, ...data }, ...cells);
  return element;
}

function findings(app: App, report: Report): HTMLElement {
  const line = (label: string, ...texts: HTMLElement[]) =>
    texts.length > 0 && div("gg-finding-line", span("gg-muted", label), h("div", {}, ...texts));
  const body = report.findings.map(({ title, places, seen, built, fixes }, number) =>
    row(
      { "data-number": number },
      () => go(app, "finding", { number }),
      h("td", { class: "gg-muted" }, `${number + 1}`),
      h(
        "td",
        { class: "gg-finding-text" },
        h("div", {}, h("b", {}, title), ...places.map((place) => ` · ${place}`)),
        line("Seen", h("div", {}, seen)),
        built !== "" && line("Built", h("div", {}, built)),
        line("Fix", ...fixes.map((fix) => div("gg-fix", fix))),
      ),
    ),
  );
  return h("table", { class: "gg-table" }, h("tbody", {}, ...body));
}

function table(app: App, content: Table): (HTMLElement | false)[] {
  const { columns, numeric, rows, indices, evaluations, count } = content;
  const style = (column: number) => ({ class: numeric[column] && "gg-number" });
  const body = rows.map((texts, i) => {
    const cells = texts.map((text, column) => h("td", style(column), text));
    const [index, evaluation] = [indices[i], evaluations[i]];
    return index === null
      ? h("tr", {}, ...cells)
      : row(
          { "data-index": index, "data-evaluation": evaluation },
          () => go(app, "row", { index, evaluation }),
          ...cells,
        );
  });
  const head = h(
    "thead",
    {},
    h("tr", {}, ...columns.map((name, column) => h("th", style(column), name))),
  );
  return [
    h("table", { class: "gg-table" }, head, h("tbody", {}, ...body)),
    more(count, rows.length),
  ];
}

const more = (all: number, shown: number) =>
  all > shown &&
  h("p", { class: "gg-muted" }, `… and ${count(all - shown)} more, in the Report itself.`);
