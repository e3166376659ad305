// Charts of stacked bars.

import { h } from "./dom.js";
import { money, number } from "./format.js";
import { empty } from "./widgets.js";

export const PHASES = ["leased", "idle", "owed"];
const STEP_MS = { minute: 60_000, hour: 3_600_000, day: 86_400_000 };

/** One of a Usage's amounts, over all its phases. */
export const total = (usage, amount) =>
  PHASES.reduce((sum, it) => sum + (usage?.[it]?.[amount] ?? 0), 0);

/** The start of the last `count` steps. It is the same for a whole step, so that pages can share the answer. */
export const startOfLast = (count, step) =>
  new Date((Math.floor(Date.now() / STEP_MS[step]) - count + 1) * STEP_MS[step]).toISOString();

function niceCeiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 3, 4, 6, 8, 10].map((it) => it * power).find((it) => it >= value * 0.999);
}

/** Each bar has a `label`, and a value for each of `series`. */
export function chart(title, { bars, series, show, summary, ifEmpty }) {
  const sum = (bar) => bar.values.reduce((all, it) => all + it, 0);
  const highest = Math.max(0, ...bars.map(sum));
  const caption = h("figcaption", h("h2", title), h("span.muted", summary));
  if (highest === 0) return h("figure", caption, empty(ifEmpty));
  const top = niceCeiling(highest);
  const width = bars.length;
  const thickness = 0.76 * Math.min(1, width / 12);
  const draw = (bar, x) => {
    let y = 100;
    const parts = bar.values.map((value, at) => {
      const height = (100 * value) / top;
      return (
        value > 0 &&
        h(`rect.${series[at]}`, {
          x: x + (1 - thickness) / 2,
          width: thickness,
          y: (y -= height),
          height,
        })
      );
    });
    const values = bar.values.map((it, at) =>
      series.length > 1 ? `${series[at]} ${show(it)}` : show(it),
    );
    return h(
      "g",
      h("title", `${bar.label}: ${values.join(", ")}`),
      h("rect.column", { x, width: 1, height: 100 }),
      parts,
    );
  };
  const label = `${title}, from ${bars[0].label} to ${bars.at(-1).label}. The highest is ${show(highest)}.`;
  return h(
    "figure",
    caption,
    h(
      "div.plot",
      h(
        "div.scale",
        { "aria-hidden": "true" },
        [top, top / 2, 0].map((it) => h("span", show(it))),
      ),
      h(
        "svg",
        {
          viewBox: `0 0 ${width} 100`,
          preserveAspectRatio: "none",
          role: "img",
          "aria-label": label,
        },
        [0, 50, 100].map((y) => h("line", { x2: width, y1: y, y2: y })),
        bars.map(draw),
      ),
      h(
        "div.axis",
        h("span", bars[0].label),
        series.length > 1 &&
          h(
            "span",
            series.map((it) => h(`span.key.${it}`, it)),
          ),
        h("span", bars.at(-1).label),
      ),
    ),
  );
}

/** A bar for each step of a report by time. `value` gets a phase's amounts, and the step's length so far. */
function barsOf(report, step, value) {
  const usage = new Map(report.rows.map((it) => [Date.parse(it.start_time), it.usage]));
  const [start, end, length] = [
    Date.parse(report.start_time),
    Date.parse(report.end_time),
    STEP_MS[step],
  ];
  const style =
    step === "day"
      ? { month: "short", day: "numeric", timeZone: "UTC" }
      : {
          hour: "2-digit",
          minute: "2-digit",
          hourCycle: "h23",
          weekday: step === "hour" ? "short" : undefined,
        };
  const bars = [];
  for (let time = start - (start % length); time < end; time += length) {
    const seconds = (Math.min(time + length, end) - Math.max(time, start)) / 1000;
    const values = PHASES.map((it) => (usage.has(time) ? value(usage.get(time)[it], seconds) : 0));
    bars.push({ label: new Date(time).toLocaleString("en", style), values });
  }
  return bars;
}

export const sandboxChart = (report, step) =>
  chart("Sandboxes", {
    bars: barsOf(report, step, (it, seconds) => it.sandbox_seconds / seconds),
    series: PHASES,
    show: number,
    summary: `the mean of each ${step}`,
    ifEmpty: "There was no sandbox in this period.",
  });

export const spendChart = (report, step) =>
  chart("Spend", {
    bars: barsOf(report, step, (it) => it.cost),
    series: PHASES,
    show: money,
    summary: `${money(total(report.total, "cost"))} in all`,
    ifEmpty: "Nothing was spent. Sandboxes cost what their environment's prices say.",
  });
