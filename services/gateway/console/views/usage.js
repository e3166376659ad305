// What was used and what it cost, and the budgets.

import { call, read, usageCsv } from "../api.js";
import { sandboxChart, spendChart, startOfLast, total } from "../charts.js";
import { act, ask } from "../dialogs.js";
import { h } from "../dom.js";
import { Field } from "../fields.js";
import { hours, money, word } from "../format.js";
import { can, param } from "../page.js";
import {
  actions,
  badge,
  button,
  environmentLink,
  filters,
  heading,
  meter,
  muted,
  section,
  table,
  tenantFilter,
  tiles,
  when,
} from "../widgets.js";

const MAX_ROWS = 100;
const MAX_CSV_ROWS = 5000;
const PERIODS = {
  "": "Last 30 days",
  week: "Last 7 days",
  day: "Last 24 hours",
  hour: "Last hour",
  month: "This month",
  previous: "Last month",
};
const GROUPS = { "": "Environment", tenant: "Tenant", holder: "Holder", label: "Label" };

function period() {
  const now = new Date();
  const month = (offset) =>
    new Date(Date.UTC(now.getUTCFullYear(), now.getUTCMonth() + offset)).toISOString();
  const last = (steps, step) => [{ start_time: startOfLast(steps, step) }, step];
  switch (param("period")) {
    case "hour":
      return last(60, "minute");
    case "day":
      return last(24, "hour");
    case "week":
      return last(7, "day");
    case "month":
      return [{ start_time: month(0) }, "day"];
    case "previous":
      return [{ start_time: month(-1), end_time: month(0) }, "day"];
    default:
      return last(30, "day");
  }
}

export async function usage() {
  const [times, step] = period();
  const scope = { tenant: param("tenant"), environment: param("environment"), ...times };
  const isByLabel = param("by") === "label";
  const request = {
    ...scope,
    group_by: isByLabel ? param("key") && `label:${param("key")}` : param("by") || "environment",
  };
  const [overTime, grouped, { budgets }] = await Promise.all([
    read("UsageService/GetUsage", { ...scope, group_by: step }),
    read("UsageService/GetUsage", { ...request, limit: MAX_ROWS }),
    read("UsageService/ListBudgets", { tenant: scope.tenant, page_size: 1000 }),
  ]);
  const all = overTime.total;
  return [
    heading("Usage", { buttons: act("Download CSV", () => download(request)) }),
    filters(
      ["period", "Period", PERIODS],
      ["by", "By", GROUPS],
      isByLabel && ["key", "Label's key", "such as team"],
      ["environment", "Environment", "all"],
      tenantFilter(),
    ),
    tiles({
      Cost: money(total(all, "cost")),
      "Of that, idle": money(all.idle.cost),
      "Of that, owed": money(all.owed.cost),
      "Sandbox-hours": hours(total(all, "sandbox_seconds")),
      "CPU-hours": hours(total(all, "cpu_seconds")),
      "GiB-hours": hours(total(all, "gib_seconds")),
    }),
    h("div.charts", spendChart(overTime, step), sandboxChart(overTime, step)),
    section(
      `By ${(GROUPS[param("by")] ?? "name").toLowerCase()}`,
      groups(grouped, request.group_by),
    ),
    section(
      "Budgets",
      budgetTable(budgets),
      button("Set a budget", () => setBudget()),
    ),
  ];
}

function groups({ rows, rest }, by) {
  const name = (it) => {
    if (it.isRest) return muted("the rest");
    if (by === "environment")
      return (
        environmentLink({ tenant: it.tenant, environment: it.name }) || muted("former orphans")
      );
    return by === "tenant" ? it.tenant || muted("former orphans") : h("bdi", it.name);
  };
  return table(
    rest ? [...rows, { isRest: true, usage: rest }] : rows,
    {
      Name: name,
      Tenant: can("operator") && by !== "environment" && by !== "tenant" && ((it) => it.tenant),
      "#Leased hours": (it) => hours(it.usage.leased.sandbox_seconds),
      "#Idle hours": (it) => hours(it.usage.idle.sandbox_seconds),
      "#Owed hours": (it) => hours(it.usage.owed.sandbox_seconds),
      "#CPU-hours": (it) => hours(total(it.usage, "cpu_seconds")),
      "#GiB-hours": (it) => hours(total(it.usage, "gib_seconds")),
      "#Cost": (it) => money(total(it.usage, "cost")),
    },
    {
      key: (it) => `${it.tenant}/${it.name}`,
      ifEmpty: by
        ? "Nothing was used. Try a longer period, and check that the names above are whole."
        : "Type a label's key above, and press Enter.",
    },
  );
}

async function download(request) {
  const href = URL.createObjectURL(await usageCsv({ ...request, limit: MAX_CSV_ROWS }));
  const [from, to] = [request.start_time, request.end_time ?? new Date().toISOString()].map((it) =>
    it.slice(0, 16).replace(":", ""),
  );
  h("a", { href, download: `usage-${from}-to-${to}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  return "Downloaded.";
}

function setBudget(old) {
  const which = [
    can("operator") &&
      new Field("tenant", "Tenant", { value: param("tenant"), example: "default" }),
    new Field("environment", "Environment", {
      value: param("environment"),
      required: !can("operator"),
      hint: can("operator") && "Empty means the whole tenant.",
    }),
    new Field("period", "For each", {
      kind: "choice",
      choices: [
        ["BUDGET_PERIOD_MONTH", "month"],
        ["BUDGET_PERIOD_DAY", "day"],
      ],
    }),
  ];
  ask(old ? `Change ${nameOf(old)}` : "Set a budget", {
    text: "Once it is spent, new leases are refused until its period ends. Running ones go on.",
    fields: [
      ...(old ? [] : which),
      new Field("amount", "Amount", {
        kind: "number",
        value: old?.amount,
        required: true,
        hint: "In the unit of the environments' prices.",
      }),
    ],
    action: "Set",
    run: (values) =>
      call("UsageService/SetBudget", { ...(old && keyOf(old)), ...values }).then(
        () => "The budget is set.",
      ),
  });
}

const nameOf = (it) =>
  `the budget of ${it.environment || `all of ${it.tenant}`} for a ${word(it.period, "BUDGET_PERIOD")}`;

const keyOf = ({ tenant, environment, period }) => ({ tenant, environment, period });

function budgetTable(budgets) {
  const remove = (it) =>
    ask(`Remove ${nameOf(it)}`, {
      text: "Nothing then limits what this costs, unless another budget does.",
      action: "Remove",
      tone: "danger",
      run: () => call("UsageService/DeleteBudget", keyOf(it)).then(() => "Removed."),
    });
  return table(
    budgets,
    {
      For: (it) => environmentLink(it) || `all of ${it.tenant}`,
      Each: (it) => word(it.period, "BUDGET_PERIOD"),
      State: (it) => badge(word(it.state, "BUDGET_STATE")),
      Spent: (it) => [
        `${money(it.spent)} of ${money(it.amount)}`,
        meter("Spent", it.spent, it.amount),
      ],
      Resets: (it) => when(it.reset_time),
      _Actions: (it) =>
        (it.environment || can("operator")) &&
        actions(
          button("Change", () => setBudget(it)),
          button("Remove", () => remove(it), "danger"),
        ),
    },
    {
      key: (it) => Object.values(keyOf(it)).join("/"),
      ifEmpty:
        "There is none, so nothing limits the cost. Give an environment prices, and set one.",
    },
  );
}
