/** The Histogram, Block and Node tabs. */

import type { App } from "../app";
import { button, div, fill, h, iconButton, span, textBox } from "../dom";
import { count, duration, opLabel, parse, plural, short, typeLabel } from "../format";
import type { Details, Mode } from "../types";
import { point, sliceText } from "./slice";

const MOST_LINKS = 24;

export async function histogramPanel(
  app: App,
  { index }: Details,
  mode: Mode,
): Promise<HTMLElement> {
  const { counts, ...ends } = await app.ask("histogram", { index, mode });
  if (!counts.length) return div("gg-blank", "No element is finite.");
  const [low, high, most] = [parse(ends.low), parse(ends.high), Math.max(...counts)];
  const edge = (i: number) => short(low * (1 - i / counts.length) + high * (i / counts.length), 3);
  const bars = div("gg-bars");
  const pointed = div("gg-pointed");
  const logarithmic = h("input", { type: "checkbox", checked: true, onchange: () => draw() });
  const draw = () => {
    const bar = (n: number, i: number) => {
      const title = `${edge(i)} to ${edge(i + 1)}: ${count(n)}`;
      const element = h("div", {
        title,
        "data-count": n,
        onpointerenter: () => fill(pointed, title),
      });
      const share = logarithmic.checked ? Math.log1p(n) / Math.log1p(most) : n / most;
      element.style.setProperty("--gg-share", n ? `max(1px, ${100 * share}%)` : "0");
      return element;
    };
    fill(bars, ...counts.map(bar));
  };
  draw();
  const ticks = div(
    "gg-ticks",
    ...[0, 0.25, 0.5, 0.75, 1].map((t) => span("", edge(t * counts.length))),
  );
  const total = span(
    "gg-muted",
    `${plural(
      counts.reduce((a, b) => a + b),
      "finite element",
    )}`,
  );
  return div(
    "gg-histogram",
    div("gg-line", h("label", {}, logarithmic, "Logarithmic counts"), total, pointed),
    bars,
    ticks,
  );
}

export async function blockPanel(app: App, details: Details): Promise<HTMLElement> {
  const { index, shape, block: size } = details;
  const at = app.box?.map(([start]) => start) ?? [0, 0, 0, 0];
  const { start, scales, offsets, codes, values, bytes } = await app.ask("block", { index, at });
  const go = (column: number) => app.choose(index, point(at.with(3, column)));
  const previous = iconButton("left", "Previous block", () => go(start - size));
  const next = iconButton("right", "Next block", () => go(start + size));
  [previous.disabled, next.disabled] = [start === 0, start + size >= shape[3]];
  const where = sliceText(point(at).with(3, [start, start + size]), shape);
  const formula = span("gg-muted", `value = scale × code${offsets ? " + offset" : ""}`);
  const length = size / scales.length;
  const runs = scales.map((scale, run) => {
    const cell = (code: string, i: number) => {
      const place = run * length + i;
      const chosen = app.box !== null && start + place === at[3];
      const attributes = {
        class: chosen && "gg-chosen",
        title: `${start + place}: ${values[place]}`,
        onclick: () => go(start + place),
      };
      return h("div", attributes, h("b", {}, code), span("gg-muted", short(values[place], 3)));
    };
    const head = div(
      "gg-line gg-scale",
      span("gg-muted", "scale"),
      h("b", {}, scale),
      offsets && span("gg-muted", "offset"),
      offsets && h("b", {}, offsets[run]),
    );
    return div(
      "gg-run",
      head,
      div("gg-codes", ...codes.slice(run * length, (run + 1) * length).map(cell)),
    );
  });
  const raw = h(
    "details",
    {},
    h("summary", { class: "gg-muted" }, plural(bytes.split(" ").length, "byte")),
    h("code", {}, bytes),
  );
  return div(
    "gg-block",
    div("gg-line", previous, h("code", {}, `[${where}]`), next, formula),
    ...runs,
    raw,
  );
}

export function nodePanel(app: App, details: Details): HTMLElement {
  const { index, origin, shares, seconds } = details;
  const kind = app.kind(index);
  const link = (other: number, slot?: number) =>
    div(
      "gg-line",
      slot !== undefined && span("gg-muted", `${slot}`),
      button(app.structure.names[other], () => app.select(other), { class: "gg-link gg-name" }),
      span("gg-op", opLabel(app.kind(other))),
      span("gg-type", typeLabel(app.kind(other))),
    );
  const everywhere = h("input", { type: "checkbox" });
  const editable = app.host.live && !details.opaque;
  const params = Object.entries(details.params).map(([name, value]) => {
    const edit = (text: string) =>
      app.command("edit_param", { index, name, text, everywhere: everywhere.checked });
    return h(
      "label",
      {},
      span("gg-muted", name),
      editable
        ? textBox(name, edit, { value, title: "Press Enter to see what changes" })
        : h("code", {}, value),
    );
  });
  const consumers = app.consumers[index];
  const code = (text: string) => [h("code", {}, text)];
  const sections: [string, (Node | string | false)[] | false | null][] = [
    ["Index", code(`${index}`)],
    [
      "Parameters",
      params.length > 0 && [
        div("gg-params", ...params),
        editable &&
          h(
            "label",
            { class: "gg-muted" },
            everywhere,
            `Edit every ${kind.op} that has the same setting`,
          ),
      ],
    ],
    [
      "Sources",
      details.slots.flatMap((source, slot) => (source === null ? [] : [link(source, slot)])),
    ],
    [
      "Consumers",
      consumers.length > 0 && [
        ...consumers.slice(0, MOST_LINKS).map((other) => link(other)),
        consumers.length > MOST_LINKS && `… and ${count(consumers.length - MOST_LINKS)} more`,
      ],
    ],
    ["ne", code(details.shape.toReversed().join(", "))],
    ["nb", code(`${details.nb.join(", ")}${details.contiguous ? "" : "  (not contiguous)"}`)],
    [
      shares?.writes ? "Writes into" : "View of",
      shares && [link(shares.index), div("gg-muted", `at byte offset ${count(details.offset)}`)],
    ],
    ["Gradient", details.gradient !== null && [link(details.gradient)]],
    ["Flags", details.flags.length > 0 && [details.flags.join(", ")]],
    ["Backend", kind.backend !== null && [kind.backend]],
    ["Memory", details.place !== null && code(details.place)],
    ["Time", seconds !== null && [duration(seconds)]],
    ["Opaque", details.opaque !== null && [details.opaque]],
    ["Built in", origin !== null && origin.function !== "" && code(origin.function)],
    [
      "Made at",
      origin !== null &&
        origin.file !== "" && [
          div("gg-muted", `line ${origin.line} of ${origin.file}`),
          ...code(origin.code),
        ],
    ],
    [
      "Call stack",
      origin !== null &&
        origin.callers.length > 1 &&
        origin.callers.map((name) => div("gg-muted", name)),
    ],
  ];
  return h(
    "dl",
    { class: "gg-facts" },
    ...sections.flatMap(([title, body]) =>
      body && body.length > 0 ? [h("dt", {}, title), h("dd", {}, ...body)] : [],
    ),
  );
}
