// GPU-hours against share and against use, by project, user and month.

import { json, poll, report, request } from "./api.js";
import { h, patch } from "./dom.js";
import { energy, now, number, percent, sentence, sum, visible } from "./format.js";
import { choice, empty, meter, panel, remember, table } from "./parts.js";

const PERIODS = [["1", "Day"], ["7", "Week"], ["30", "30 days"], ["90", "90 days"], ["365", "Year"]];
const [MOST_BARS, MOST_MONTHS] = [25, 13];
const monthName = (date) => date.toLocaleDateString("en", { month: "long", year: "numeric" });
const projectOf = (row) => row.project ?? "(no project)";

function chart(rows, nameOf) {
  const total = sum(rows, (row) => row.gpu_hours);
  const totals = new Map();
  for (const row of rows) {
    const { hours, share } = totals.get(nameOf(row)) ?? { hours: 0, share: 0 };
    totals.set(nameOf(row), { name: nameOf(row), hours: hours + row.gpu_hours, share: share + row.entitled });
  }
  const bars = [...totals.values()].sort((first, second) => second.hours - first.hours);
  const widest = Math.max(...bars.map(({ hours, share }) => Math.max(hours / total, share)));
  const along = (part) => `${((100 * part) / widest).toFixed(2)}%`;
  const bar = ({ name, hours, share }) => {
    const used = hours / total;
    return h(
      "li",
      h("bdi.name", visible(name)),
      h(
        "span.track",
        h("i.within", { style: `width: ${along(Math.min(used, share))}` }),
        used > share && h("i.over", { style: `width: ${along(used - share)}` }),
        h("i.share", { style: `left: ${along(share)}` }),
      ),
      h("span.figures", h("b", `${number(hours)} h`), h("small", `${percent(used)} used, ${percent(share)} share`)),
    );
  };
  return [
    h("ul.chart", bars.slice(0, MOST_BARS).map(bar)),
    bars.length > MOST_BARS && empty(`The table has the other ${number(bars.length - MOST_BARS)}.`),
    h(
      "ul.legend.chart-key",
      h("li", h("i.within"), "GPU-hours"),
      h("li", h("i.over"), "beyond the share"),
      h("li", h("i.share"), "share"),
    ),
  ];
}

/** The sum of a figure that a row may lack, or null if all do. */
const known = (rows, key) => (rows.some((row) => row[key] !== null) ? sum(rows, (row) => row[key]) : null);

const together = (rows) =>
  Object.fromEntries(["gpu_hours", "used_gpu_hours", "measured_gpu_hours", "energy_wh"].map((key) => [key, known(rows, key)]));

const USE_COLUMNS = {
  "#GPU-hours": (row) => number(row.gpu_hours),
  "Of those, busy": ({ used_gpu_hours: used, measured_gpu_hours: measured, gpu_hours: held }) =>
    used === null
      ? h("span.dim", "no readings")
      : [
          h("span.gauge", meter(used / measured), `${number(used)} h, ${percent(used / measured)}`),
          measured < 0.9 * held && h("small", `of the ${number(measured)} h with readings`),
        ],
  "#Energy": (row) => energy(row.energy_wh),
};

const summed = (title, groups) =>
  table({ [title]: (row) => visible(row.name), ...USE_COLUMNS }, groups.map(([name, rows]) => ({ name, ...together(rows) })));

const COLUMNS = {
  Project: (row) => visible(projectOf(row)),
  User: (row) => visible(row.user),
  "#Tasks": (row) => number(row.tasks),
  ...USE_COLUMNS,
  "#Slot-hours": (row) => number(row.slot_hours),
  "#GPUs now": (row) => number(row.gpus_now),
  "#Share": (row) => percent(row.entitled),
  "#Recent use, as fair share counts it": (row) => percent(row.used),
};

const QUOTA_COLUMNS = {
  "Quota of": (quota) => visible(quota.holder),
  Resource: (quota) => visible(quota.title),
  Taken: ({ used, limit }) => h("span.gauge", meter(limit ? used / limit : 1), `${number(used)} of ${number(limit)}`),
  "#Left": (quota) => number(quota.left),
};

const shares = (rows) =>
  sum(rows, (row) => row.gpu_hours) > 0
    ? h("div.halves", panel("By project", chart(rows, projectOf)), panel("By user", chart(rows, (row) => row.user)))
    : h("section.panel", empty("No job has had a GPU in this time."));

const page = ({ usage: rows, quotas }, months) => [
  // Pods outside the queue have no share.
  shares(rows.filter((row) => row.entitled > 0)),
  known(rows, "used_gpu_hours") !== null &&
    h(
      "div.halves",
      panel("Allocated and used, by project", summed("Project", [...Map.groupBy(rows, projectOf)])),
      months.length > 0 && panel("By month", summed("Month", months)),
    ),
  rows.length > 0 && h("section.panel", table(COLUMNS, rows)),
  quotas.length > 0 && panel("Quotas now", table(QUOTA_COLUMNS, quotas)),
];

/** The start of a day, or of one some days later, in the browser's time zone. */
function midnight(date, later = 0) {
  const [year, month, day] = date.split("-").map(Number);
  return Math.max(0, new Date(year, month - 1, day + later) / 1000);
}

/** The first and last day of a month such as 2026-02. */
function daysOf(month) {
  const [year, index] = month.split("-").map(Number);
  return { from: `${month}-01`, to: `${month}-${new Date(year, index, 0).getDate()}` };
}

function recentMonths() {
  const today = new Date();
  return Array.from({ length: 24 }, (_, back) => {
    const date = new Date(today.getFullYear(), today.getMonth() - back);
    const value = `${date.getFullYear()}-${String(date.getMonth() + 1).padStart(2, "0")}`;
    return h("option", { value }, monthName(date));
  });
}

/** The name and the rows of each of a period's last months that has any. */
async function byMonth(answer, signal) {
  const months = [];
  for (let until = answer.until ?? now(), count = 0; until > answer.since && count < MOST_MONTHS; count++) {
    const last = new Date(until * 1000 - 1);
    const since = Math.max(answer.since, new Date(last.getFullYear(), last.getMonth()) / 1000);
    const isWhole = since === answer.since && count === 0;
    const { usage } = isWhole ? answer : await json("../v1/usage", { query: { since, until }, signal });
    if (usage.length > 0) months.push([monthName(last), usage]);
    until = since;
  }
  return months;
}

const queryOf = ({ days, from, to }) =>
  days ? { days } : { since: from ? midnight(from) : 0, until: to && midnight(to, 1) };

async function download(period) {
  const href = URL.createObjectURL(await request("../v1/usage.csv", { query: { ...queryOf(period), readings: true } }));
  const name = period.days ? `${period.days}d` : `${period.from || "start"}-to-${period.to || "now"}`;
  h("a", { href, download: `gpuyard-usage-${name}.csv` }).click();
  URL.revokeObjectURL(href);
}

export function showUsage(main, choices, signal) {
  const [size, body] = [h("span.dim"), h("div.stack")];
  const [periods, save] = [choice("days", "Period", PERIODS), h("button", "Export CSV")];
  const month = h("select", { "aria-label": "Month" }, h("option", { value: "" }, "Month"), recentMonths());
  const [from, to] = [choices.from, choices.to].map((value) => h("input", { type: "date", value }));
  let period;

  function choose(chosen) {
    period = chosen.days || chosen.from || chosen.to ? chosen : { days: "30" };
    for (const radio of periods.querySelectorAll("input")) radio.checked = radio.value === period.days;
    // To set a field that is being typed into would start it anew.
    for (const [field, value = ""] of [[from, period.from], [to, period.to]]) if (field.value !== value) field.value = value;
    const isMonth = ({ value }) => value && daysOf(value).from === period.from && daysOf(value).to === period.to;
    month.value = [...month.options].find(isMonth)?.value ?? "";
  }

  choose(PERIODS.some(([value]) => value === choices.days) ? { days: choices.days } : { from: from.value, to: to.value });
  document.title = "Usage · gpuyard";
  const filters = h("div.filters", periods, month, h("label", "From ", from), h("label", "To ", to), save);
  main.append(h("div.heading", h("h1", "Usage"), size), filters, body);
  const refresh = poll(signal, 60, async () => {
    const answer = await json("../v1/usage", { query: queryOf(period), signal }).catch((error) => {
      // The dates can be put right, so the page stays.
      if (![409, 422].includes(error.status)) throw error;
      return { error };
    });
    const months = answer.usage && known(answer.usage, "used_gpu_hours") !== null ? await byMonth(answer, signal) : [];
    patch(size, answer.usage && `${number(sum(answer.usage, (row) => row.gpu_hours))} GPU-hours`);
    patch(body, answer.usage ? page(answer, months) : h("p.callout", sentence(answer.error.message)));
  });
  filters.onchange = ({ target }) => {
    if (target === month) choose(month.value ? daysOf(month.value) : {});
    else choose(target.type === "radio" ? { days: target.value } : { from: from.value, to: to.value });
    remember("/usage", period);
    refresh();
  };
  save.onclick = () => download(period).catch(report);
}
