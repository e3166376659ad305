// What is owed: cleanups, their attempts, and orphans.

import { call, read } from "../api.js";
import { act, ask } from "../dialogs.js";
import { h } from "../dom.js";
import { Field } from "../fields.js";
import { count, exactly, roughly, secondsBetween, sentence, shortId, word } from "../format.js";
import { can, param, url } from "../page.js";
import {
  actions,
  badge,
  button,
  code,
  environmentLink,
  facts,
  filters,
  heading,
  idLink,
  link,
  muted,
  pager,
  paging,
  section,
  stateOf,
  table,
  tenantFilter,
  when,
} from "../widgets.js";

const isPending = (it) => it.state === "RESOURCE_STATE_PENDING_CLEANUP";

async function retry(resource_id) {
  const { results } = await call("SandboxService/RetryCleanup", {
    resource_id,
    reason: "from the console",
  });
  if (results.length === 0) return "Its cleanup is no longer pending.";
  const [{ outcome, detail }] = results;
  return outcome === "RETRY_OUTCOME_GONE"
    ? "It is gone."
    : `It is still pending. ${sentence(detail || word(outcome, "RETRY_OUTCOME"))}`;
}

const abandon = (it) =>
  ask("Abandon the cleanup", {
    text: [
      "Leasehold stops trying, and whatever exists at ",
      code(it.provider),
      " as ",
      code(it.handle || it.resource_id),
      " is yours to remove.",
    ],
    fields: [new Field("reason", "Reason", { required: true, hint: "For the event log." })],
    action: "Abandon",
    tone: "danger",
    run: ({ reason }) =>
      call("SandboxService/AbandonCleanup", { resource_id: it.resource_id, reason }).then(
        () => "Abandoned.",
      ),
  });

const buttons = (it) => [
  (isPending(it) || it.state === "RESOURCE_STATE_ABANDONED") &&
    act("Retry now", () => retry(it.resource_id)),
  isPending(it) && can("operator") && button("Abandon", () => abandon(it), "danger"),
];

export const waitsFor = (it) => [
  it.waiting_for === "WAITING_FOR_COOLDOWN" ? "its next attempt" : it.waiting_detail,
  it.next_try_time && [", due ", when(it.next_try_time)],
  it.last_error && h("p.error", it.last_error),
];

export async function cleanups() {
  const scope = {
    tenant: param("tenant"),
    provider: param("provider"),
    environment: param("environment"),
  };
  const [owed, abandoned, orphans] = await Promise.all([
    read("SandboxService/ListCleanups", {
      ...scope,
      stuck_only: param("show") === "stuck",
      ...paging(),
    }),
    read("SandboxService/ListSandboxes", { ...scope, states: ["RESOURCE_STATE_ABANDONED"] }),
    can("operator") && read("SandboxService/ListOrphans", { provider: scope.provider }),
  ]);
  const more = (page, command) =>
    page.next_page_token && h("p.muted", "There are more: see ", code(command), ".");
  return [
    heading("Cleanup"),
    filters(
      ["provider", "Provider", "all"],
      ["environment", "Environment", "all"],
      tenantFilter(),
      ["show", "Show", { "": "All that is owed", stuck: "Only stuck" }],
    ),
    table(
      owed.cleanups,
      {
        Id: (it) => idLink("cleanup", it.resource_id),
        State: stateOf,
        Where: (it) => [environmentLink(it), muted(` at ${it.provider}`)],
        Owed: (it) => when(it.owed_time),
        "#Attempts": (it) => it.attempts,
        "Waits for": waitsFor,
        _Actions: (it) => actions(buttons(it)),
      },
      {
        key: (it) => it.resource_id,
        ifEmpty: location.search
          ? "Nothing that matches is owed."
          : "Nothing is owed: every sandbox whose lease has ended is gone, or kept on purpose.",
      },
    ),
    pager(owed),
    abandoned.sandboxes.length > 0 &&
      section("Abandoned", [
        table(abandoned.sandboxes, {
          Id: (it) => idLink("cleanup", it.id),
          Where: (it) => [environmentLink(it), muted(` at ${it.provider}`)],
          When: (it) => when(it.state_time),
          Why: (it) => it.state_reason,
          _Actions: (it) => act("Retry now", () => retry(it.id)),
        }),
        more(abandoned, "leasehold sandbox list --state abandoned"),
      ]),
    orphans &&
      section(
        "Orphans",
        [orphanTable(orphans), more(orphans, "leasehold sandbox orphans")],
        act("Look for orphans", runInventory),
      ),
  ];
}

async function runInventory() {
  const { reports } = await call("SandboxService/RunInventory", { provider: param("provider") });
  const failures = reports.filter((it) => it.error).map((it) => ` ${it.provider}: ${it.error}`);
  return `Found ${count(
    reports.reduce((sum, it) => sum + it.orphans, 0),
    "orphan",
  )} in ${count(reports.length, "account")}.${failures.join("")}`;
}

function orphanTable({ orphans }) {
  const destroy = (it) =>
    ask("Destroy the orphan", {
      text: [
        "The ledger knows nothing of ",
        code(it.handle || it.id),
        ", so somebody's work may be in it. This cannot be undone.",
      ],
      action: "Destroy",
      tone: "danger",
      run: () =>
        call("SandboxService/DestroySandbox", { sandbox_id: it.id }).then(
          () => "Its cleanup has begun.",
        ),
    });
  return table(
    orphans,
    {
      Id: (it) => code(it.id),
      Kind: (it) => word(it.kind, "RESOURCE_KIND"),
      Provider: (it) => it.provider,
      Account: (it) => it.account,
      "First seen": (it) => when(it.first_seen_time),
      _Actions: (it) => button("Destroy", () => destroy(it), "danger"),
    },
    {
      ifEmpty:
        "The last inventory found nothing with this deployment's mark that the ledger does not know.",
    },
  );
}

export async function cleanup(id) {
  const { cleanup: it, attempts } = await read("SandboxService/GetCleanup", { resource_id: id });
  return [
    heading(`${it.kind === "RESOURCE_KIND_TEMPLATE" ? "Template" : "Sandbox"} ${shortId(id)}`, {
      beside: stateOf(it),
      buttons: buttons(it),
    }),
    facts({
      Id: code(id),
      Environment: environmentLink(it),
      Provider: it.provider,
      Account: it.account,
      Handle: code(it.handle),
      Why: it.state_reason,
      Owed: when(it.owed_time),
      "Waits for": waitsFor(it),
      History: link(url(["events"], { sandbox: id }), "Its events"),
    }),
    section(
      "Attempts at its cleanup",
      table(
        attempts.slice(0, 100),
        {
          "#No.": (attempt) => attempt.number,
          Began: (attempt) => h("time", exactly(attempt.start_time)),
          "#Took": (attempt) =>
            roughly(Math.max(0, secondsBetween(attempt.start_time, attempt.end_time))),
          Outcome: (attempt) => (attempt.error ? h("p.error", attempt.error) : badge("gone")),
        },
        { key: (attempt) => attempt.number, ifEmpty: "No attempt has finished." },
      ),
    ),
  ];
}
