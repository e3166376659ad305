// Is anything leaking? And how many sandboxes there are, how quickly they come, and what they cost.

import { read } from "../api.js";
import { chart, sandboxChart, spendChart, startOfLast, total } from "../charts.js";
import { h } from "../dom.js";
import {
  count,
  fromNow,
  money,
  number,
  roughly,
  secondsBetween,
  sentence,
  word,
} from "../format.js";
import { here, param, url } from "../page.js";
import {
  badge,
  code,
  heading,
  link,
  muted,
  notice,
  section,
  table,
  tabs,
  tiles,
} from "../widgets.js";

const PERIODS = {
  hour: ["Hour", 60, "minute"],
  day: ["Day", 24, "hour"],
  month: ["30 days", 30, "day"],
};
const MAX_ACQUIRES = 60;

export async function overview() {
  const [name, steps, step] = Object.hasOwn(PERIODS, param("last"))
    ? PERIODS[param("last")]
    : PERIODS.hour;
  const [status, usage, today, { budgets }, { events }] = await Promise.all([
    read("StatusService/GetStatus", {}),
    read("UsageService/GetUsage", { start_time: startOfLast(steps, step), group_by: step }),
    read("UsageService/GetUsage", { start_time: startOfLast(1, "day") }),
    read("UsageService/ListBudgets", { page_size: 1000 }),
    read("EventService/ListEvents", {
      filter: { types: ["lease_acquiring", "lease_active"] },
      page_size: 4 * MAX_ACQUIRES,
    }),
  ]);
  const sum = (field) => number(status.providers.reduce((all, it) => all + it[field], 0));
  const periods = Object.entries(PERIODS).map(([last, [text]]) => [text, here({ last })]);
  return [
    heading("Overview"),
    verdict(status),
    budgets
      .filter((it) => it.state !== "BUDGET_STATE_WITHIN")
      .slice(0, 5)
      .map(budgetNotice),
    tiles({
      Leased: sum("leased"),
      Creating: sum("creating"),
      Idle: sum("idle"),
      Owed: sum("pending_cleanup"),
      "Spent today (UTC)": money(total(today.total, "cost")),
    }),
    tabs("Period", Object.fromEntries(periods), name),
    h("div.charts", sandboxChart(usage, step), acquireChart(events), spendChart(usage, step)),
    section("Providers", providers(status)),
  ];
}

/** A pending cleanup counts as a possible leak only if something blocks it. */
function leaks(it) {
  const isBlocked = it.pending_cleanup > 0 && (!it.ready || it.stuck > 0 || it.cleanup_error);
  const cause = it.ready ? it.cleanup_error : it.problem;
  const found = [
    isBlocked && [
      `${count(it.pending_cleanup, "cleanup")} pending`,
      `. The oldest fell due ${fromNow(it.oldest_owed_time)}. ${cause}`,
    ],
    it.abandoned > 0 && [`${number(it.abandoned)} abandoned`, ", which may still exist."],
    it.orphans > 0 && [count(it.orphans, "orphan"), " that the ledger does not know."],
  ];
  return found
    .filter(Boolean)
    .map(([what, more]) =>
      h("p", `${it.provider}: `, link(url(["cleanup"], { provider: it.provider }), what), more),
    );
}

function verdict({ providers, database_unconfirmed }) {
  if (database_unconfirmed) {
    return notice(
      "bad",
      h("h2", "Nothing is being cleaned up"),
      h(
        "p",
        "This database is a restored backup or a copy. If it replaces the original, run ",
        code("leasehold sandbox reconcile --after-restore"),
        "; if the original lives on, ",
        code("leasehold sandbox declare-copy"),
        ".",
      ),
    );
  }
  const found = providers.flatMap(leaks);
  if (found.length > 0) return notice("bad", h("h2", "Sandboxes may be leaking"), found);
  const doubts = providers
    .flatMap((it) => [
      !it.ready &&
        h("p", `${it.provider} has no worker, so nothing is created or destroyed there.`),
      it.inventory_error &&
        h("p", `The inventory of ${it.provider} fails, so orphans there would go unseen.`),
    ])
    .filter(Boolean);
  return notice(
    doubts.length > 0 ? "warn" : "good",
    h("h2", "Nothing is leaking"),
    doubts.length > 0 ? doubts : h("p", "Every worker is ready, and no cleanup is held up."),
  );
}

export function budgetNotice(it) {
  const isReached = it.state === "BUDGET_STATE_REACHED";
  return notice(
    isReached ? "bad" : "warn",
    `${it.environment ? `The environment ${it.environment}` : `The tenant ${it.tenant}`} has spent ${money(it.spent)} of `,
    link(url(["usage"]), `its budget of ${money(it.amount)}`),
    ` for this ${word(it.period, "BUDGET_PERIOD")}${isReached ? ", so new leases are refused, and pools are not refilled." : "."}`,
  );
}

/** A lease from a warm pool is active from its first commit, and so has no time here. */
function acquireChart(events) {
  const began = new Map(
    events.filter((it) => it.type === "lease_acquiring").map((it) => [it.lease_id, it.create_time]),
  );
  const done = events
    .filter((it) => it.type === "lease_active" && began.has(it.lease_id))
    .slice(0, MAX_ACQUIRES)
    .reverse();
  const bars = done.map((it) => ({
    label: fromNow(it.create_time),
    values: [Math.max(0, secondsBetween(began.get(it.lease_id), it.create_time))],
  }));
  const sorted = bars.map((it) => it.values[0]).sort((a, b) => a - b);
  return chart("Acquire time", {
    bars,
    series: ["leased"],
    show: roughly,
    summary:
      bars.length > 0 &&
      `median ${roughly(sorted[sorted.length >> 1])}, of ${count(bars.length, "acquire")}`,
    ifEmpty: "No lease has lately had to wait for its sandbox.",
  });
}

function providers(status) {
  const figure = (field) => (it) => (it[field] ? number(it[field]) : muted("0"));
  return table(
    status.providers,
    {
      Provider: (it) => it.provider,
      Worker: (it) => [
        badge(it.ready ? "ready" : "down"),
        " ",
        muted(it.problem ? sentence(it.problem) : it.inventory_error),
      ],
      "#Creating": figure("creating"),
      "#Leased": figure("leased"),
      "#Idle": figure("idle"),
      "#Owed": figure("pending_cleanup"),
      "#Stuck": figure("stuck"),
      "#Unconfirmed": figure("unconfirmed"),
      "#Abandoned": figure("abandoned"),
      "#Orphans": figure("orphans"),
    },
    {
      key: (it) => it.provider,
      ifEmpty: [
        "There is no provider yet. An operator registers one with ",
        code("leasehold provider add"),
        ".",
      ],
    },
  );
}
