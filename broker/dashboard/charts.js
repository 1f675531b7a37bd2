// Throughput and confirm latency over the last five minutes.

import { get } from "./api.js";
import { byId } from "./dom.js";
import { latency, short } from "./format.js";

/** @typedef {import("./reports.js").Sample} Sample */

const SPAN_SECONDS = 300;
const LEAST_SPAN_SECONDS = 60;
const HEIGHT = 140;

/** With more than this between two samples, the broker was down, and the line breaks. */
const GAP_MS = 3000;

/** @type {Sample[]} */
let samples = [];
let askedAt = -Infinity;

/** It is asked at each drawing, so the charts follow light and dark. @param {string} name */
const colour = (name) => () => getComputedStyle(document.body).getPropertyValue(name).trim();

/**
 * @param {string} id
 * @param {(value: number) => string} format
 * @param {[string, keyof Sample][]} lines
 * @returns {() => void} a way to draw the samples
 */
function chart(id, format, lines) {
  const place = byId(id);
  const axis = {
    stroke: colour("--quiet"),
    font: "11px Inter, system-ui, sans-serif",
    ticks: { show: false },
  };
  const clock = (/** @type {number} */ seconds) =>
    new Date(seconds * 1000).toLocaleTimeString("en-GB");
  /** The point under the pointer, or else the newest. @param {(value: number) => string} write */
  const readout =
    (write) =>
    (
      /** @type {import("uplot")} */ plot,
      /** @type {number | null} */ value,
      /** @type {number} */ line,
      /** @type {number | null} */ at,
    ) => {
      const shown = at === null ? plot.data[line]?.at(-1) : value;
      return typeof shown === "number" ? write(shown) : "–";
    };
  const plot = new uPlot(
    {
      width: place.clientWidth,
      height: HEIGHT,
      padding: [8, 24, 0, 0],
      cursor: { y: false, drag: { x: false } },
      scales: {
        x: {
          range: () => {
            const [first, last] = [samples[0], samples.at(-1)].map(
              (one) => (one?.time_ms ?? Date.now()) / 1000,
            );
            return [Math.min(first, last - LEAST_SPAN_SECONDS), last];
          },
        },
        y: { range: (_, __, most) => [0, Math.max(most ?? 0, 4) * 1.15] },
      },
      axes: [
        {
          ...axis,
          size: 24,
          space: 80,
          grid: { show: false },
          values: (_, ticks) => ticks.map(clock),
        },
        {
          ...axis,
          size: 54,
          space: 28,
          grid: { stroke: colour("--line"), width: 1 },
          values: (_, ticks) => ticks.map(format),
        },
      ],
      series: [
        { label: "At", value: readout(clock) },
        ...lines.map(([label], index) => {
          const stroke = colour(index === 0 ? "--accent" : "--second");
          return {
            label,
            stroke,
            width: 1.5,
            fill: index === 0 ? () => `${stroke()}22` : undefined,
            value: readout(format),
            // A second that has no neighbour would otherwise not be drawn.
            points: { show: true, size: 4, fill: stroke, filter: lonePoints },
          };
        }),
      ],
    },
    [[], [], []],
    place,
  );
  new ResizeObserver(() => plot.setSize({ width: place.clientWidth, height: HEIGHT })).observe(
    place,
  );
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () =>
    plot.redraw(true, true),
  );
  return () => {
    const points = samples.flatMap((sample, index) => {
      const isAfterGap = index > 0 && sample.time_ms - samples[index - 1].time_ms > GAP_MS;
      return isAfterGap ? [{ time_ms: sample.time_ms - 1 }, sample] : [sample];
    });
    const values = lines.map(([, field]) =>
      points.map((/** @type {Partial<Sample>} */ point) => point[field] ?? null),
    );
    plot.setData([points.map((point) => point.time_ms / 1000), ...values]);
  };
}

/** @param {import("uplot")} plot @param {number} line */
function lonePoints(plot, line) {
  const isMissing = (/** @type {number} */ index) => typeof plot.data[line][index] !== "number";
  return [...plot.data[0].keys()].filter(
    (index) => !isMissing(index) && isMissing(index - 1) && isMissing(index + 1),
  );
}

/** @type {(() => void)[] | undefined} */
let charts;

export async function updateCharts() {
  const now = Date.now();
  /** @type {Sample[]} */
  const news = await get("history", {
    seconds: Math.min(SPAN_SECONDS, Math.ceil(Math.abs(now - askedAt) / 1000) + 2),
  });
  askedAt = now;
  const newest = news.at(-1)?.time_ms;
  if (newest !== undefined) {
    // If the broker's clock has been set back, what now lies ahead is dropped.
    const all = [...samples.filter((old) => old.time_ms < news[0].time_ms), ...news];
    samples = all.filter(
      ({ time_ms }) => time_ms <= newest && time_ms > newest - 1000 * SPAN_SECONDS,
    );
  }
  charts ??= [
    chart("throughput", short, [
      ["Stored", "stored_per_second"],
      ["Delivered", "delivered_per_second"],
    ]),
    chart("latency", latency, [
      ["p50", "confirm_p50_us"],
      ["p99", "confirm_p99_us"],
    ]),
  ];
  charts.forEach((draw) => draw());
}
