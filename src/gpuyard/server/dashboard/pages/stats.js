// What a run does with its GPUs, CPU and memory: each figure beside its curve.

import { json, poll } from "./api.js";
import { h, patch, svg } from "./dom.js";
import { counted, duration, energy, gib, now, number, visible } from "./format.js";
import { empty, panel, prose, table } from "./parts.js";

const MOST_ROWS = 32;
const [WIDTH, HEIGHT] = [240, 36];
// A node may send a run's last samples this long after its end.
const LATE_S = 60;

/** An outline for each stretch that has readings. A gap stays empty, so that it is not taken for zero. */
function outlines({ step_s: step, values }, seconds, top) {
  const x = (at) => Math.min(WIDTH, (WIDTH * at * step) / seconds).toFixed(1);
  const y = (value) => (HEIGHT - 1 - ((HEIGHT - 2) * value) / top).toFixed(1);
  const stretches = [];
  values.forEach((value, at) => {
    if (value === null) return;
    if (stretches.at(-1)?.end !== at) stretches.push({ start: at, points: [] });
    Object.assign(stretches.at(-1), { end: at + 1 }).points.push(`${x(at)},${y(value)} ${x(at + 1)},${y(value)}`);
  });
  return stretches.map(({ start, end, points }) => [
    svg("polygon", { points: `${x(start)},${HEIGHT} ${points.join(" ")} ${x(end)},${HEIGHT}` }),
    svg("polyline", { points: points.join(" ") }),
  ]);
}

/** `least` is the lowest value that the plot's top may stand for. */
function plotted(figure, remark, curve, seconds, least, unit) {
  if (figure === null) return h("span.dim", "no reading");
  const known = curve?.values.filter((value) => value !== null) ?? [];
  const top = Math.max(least, ...known) || 1;
  const label = `Over ${duration(seconds)}, on a scale from 0 to ${unit(top)}`;
  const box = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img" };
  return h(
    "span.plotted",
    h("span", h("b", unit(figure)), h("small", remark)),
    known.length > 0 && svg("svg.plot", box, svg("title", label), outlines(curve, seconds, top)),
  );
}

const [inPercent, inWatts, inCores] = ["%", " W", " cores"].map((unit) => (value) => `${number(value)}${unit}`);
const inBytes = (mib) => (mib < 1024 ? `${number(mib)} MiB` : gib(mib));

function gpuTable({ gpus, hosts, ran_s: seconds }) {
  const shown = gpus.slice(0, MOST_ROWS);
  const watts = Math.max(0, ...shown.flatMap((gpu) => gpu.curves?.power_w?.values ?? []));
  const columns = {
    GPU: (gpu) => [
      gpu.address ?? "not known",
      h("small", visible([hosts.length > 1 && gpu.node, gpu.share < 1 && `${gpu.share} ×`, gpu.model, gpu.mig].filter(Boolean).join(" "))),
    ],
    Busy: (gpu) => plotted(gpu.mean_busy_percent, "mean", gpu.curves?.busy_percent, seconds, 100, inPercent),
    "GPU memory": ({ peak_memory_mib: peak, memory_mib: all, share, curves }) =>
      plotted(peak, all ? `peak, of ${gib(all * share)}` : "peak", curves?.memory_mib, seconds, all * share, gib),
    Power: (gpu) => plotted(gpu.mean_power_w, "mean", gpu.curves?.power_w, seconds, watts, inWatts),
    "#Energy": (gpu) => energy(gpu.energy_wh),
  };
  return [
    table(columns, shown),
    gpus.length > MOST_ROWS && empty(prose(`\`gpuyard stats\` shows the other ${number(gpus.length - MOST_ROWS)}.`)),
  ];
}

function hostTable(run) {
  // One host's figures are the whole run's, which also count what came after its last sample.
  const rows = run.hosts.length > 1 ? run.hosts : [{ ...run, curves: run.hosts[0]?.curves, node: run.hosts[0]?.node }];
  const slots = run.slots / rows.length;
  const cores = (row) => (rows.length > 1 && row.cpu_seconds !== null ? row.cpu_seconds / run.ran_s : row.mean_cpu_cores ?? null);
  const columns = {
    Node: (row) => visible(row.node ?? ""),
    CPU: (row) => plotted(cores(row), `mean, of ${counted(slots, "slot")}`, row.curves?.cpu_cores, run.ran_s, slots, inCores),
    Memory: (row) => plotted(row.peak_memory_mib, "peak", row.curves?.memory_mib, run.ran_s, 0, inBytes),
    "#CPU time": (row) => (row.cpu_seconds === null ? "–" : duration(row.cpu_seconds)),
  };
  return table(columns, rows.slice(0, MOST_ROWS));
}

const view = (run) =>
  run.attempt &&
  panel(
    ["Use", h("span.dim", ` over ${duration(run.ran_s)}`, !run.ended_at && " so far", run.task !== null && `, task ${run.task}`, run.attempts > 1 && `, run ${run.attempt}`)],
    run.advice.length > 0 && h("ul.advice", run.advice.map((line) => h("li", prose(line)))),
    run.gpus.length > 0 && gpuTable(run),
    hostTable(run),
  );

/** Without `attempt`, it follows the task's latest run. */
export function followStats(job, task, attempt, signal) {
  const body = h("div.use");
  poll(signal, 5, async () => {
    const run = await json(`../v1/jobs/${job}/stats`, { query: { task, attempt }, signal }).catch((error) => {
      // The rest of the page says what is wrong with the task or the run.
      if (![404, 422].includes(error.status)) throw error;
    });
    patch(body, run && view(run));
    return !(run?.job_ended_at && run.job_ended_at < now() - LATE_S);
  });
  return body;
}
