// One lease: what it is, what has happened to it, and what its sandbox uses.

import { call, read } from "../api.js";
import { ask, tell } from "../dialogs.js";
import { h } from "../dom.js";
import { Field } from "../fields.js";
import {
  bytes,
  count,
  duration,
  exactly,
  number,
  parseSize,
  roughly,
  secondsBetween,
  shortId,
  word,
} from "../format.js";
import { attempt, can, here, param, url } from "../page.js";
import {
  button,
  code,
  empty,
  environmentLink,
  facts,
  heading,
  idLink,
  link,
  linkButton,
  meter,
  muted,
  problem,
  section,
  table,
  tabs,
  tags,
  when,
} from "../widgets.js";
import { commands, commandHistory } from "./commands.js";
import { canCapture } from "./environment.js";
import { files } from "./files.js";
import { leaseBadge } from "./leases.js";
import { ports } from "./ports.js";

const INSIDE = { commands, files, ports };

export async function lease(id, tab = "") {
  const { lease } = await read("LeaseService/GetLease", { lease_id: id });
  const isActive = lease.state === "LEASE_STATE_ACTIVE";
  const names = { "": "Summary", commands: "Commands", files: "Files", ports: "Ports" };
  const hasTab = Object.hasOwn(INSIDE, tab);
  return [
    heading(`Lease ${shortId(lease.id)}`, {
      beside: leaseBadge(lease),
      buttons: [
        isActive && [button("Renew", () => renew(lease)), button("Fork", () => fork(lease))],
        isActive && canCapture(lease) && button("Capture", () => capture(lease)),
        !lease.end_time && button("Release", () => release(lease), "danger"),
      ],
    }),
    tabs(
      "Lease",
      Object.fromEntries(
        Object.entries(names).map(([path, name]) => [
          name,
          url(["leases", id, path].filter(Boolean)),
        ]),
      ),
      names[hasTab ? tab : ""],
    ),
    await (hasTab ? inside(lease, tab) : summary(lease)),
    tab === "commands" && can("admin") && (await commandHistory(lease)),
  ];
}

/** Every call into a sandbox wakes it, and keeps it awake. */
async function inside(lease, tab) {
  if (lease.end_time)
    return empty("The lease has ended, so its sandbox can no longer be looked into.");
  if (lease.state !== "LEASE_STATE_ACTIVE")
    return empty("Its sandbox is not ready yet. This page shows it once it is.");
  if (lease.sleep_after && !param("wake")) {
    return empty(
      "This sandbox sleeps when it is idle. Looking into it wakes it, and keeps it awake while this page is open. ",
      linkButton("Look anyway", here({ wake: "yes" })),
    );
  }
  const [content, failure] = await attempt(INSIDE[tab](lease));
  return content ?? problem(failure);
}

async function summary(lease) {
  const [[found], history] = await Promise.all([
    attempt(
      read("SandboxService/GetSandbox", {
        sandbox_id: lease.sandbox_id,
        with_stats: !lease.end_time,
      }),
    ),
    can("admin") &&
      read("EventService/ListEvents", { filter: { lease_id: lease.id }, page_size: 50 }),
  ]);
  const about = facts({
    Id: code(lease.id),
    Environment: environmentLink(lease),
    Holder: lease.holder,
    Labels: tags(lease.labels),
    "Why it ended": lease.end_detail,
    Expires: !lease.end_time && [
      when(lease.expire_time),
      muted(" and at the latest "),
      when(lease.max_expire_time),
    ],
    TTL: duration(lease.ttl),
    Origin: [word(lease.origin, "ORIGIN"), lease.replace_reason && `: ${lease.replace_reason}`],
    "Forked from": idLink("leases", lease.forked_from),
    "Reuse key": lease.reuse_key,
    Sandbox: [
      can("admin") ? idLink("cleanup", lease.sandbox_id) : code(shortId(lease.sandbox_id)),
      found &&
        muted(` ${word(found.sandbox.state, "RESOURCE_STATE")}, at ${found.sandbox.provider}`),
    ],
    Settings: tags(lease.settings),
  });
  return [
    h("div.columns", section("About", about), section("Use", use(lease, found?.stats))),
    section("Timeline", timeline(lease, history)),
  ];
}

function use(lease, stats) {
  const seconds = secondsBetween(lease.create_time, lease.end_time);
  const { cpu, memory, disk } = lease.settings;
  const share = (label, used, limit) => [
    bytes(used),
    limit && [muted(` of ${bytes(parseSize(limit))}`), meter(label, used, parseSize(limit))],
  ];
  return facts({
    Held: roughly(Math.max(0, seconds)),
    Reserved: [
      cpu && `${number(cpu * seconds)} CPU-seconds`,
      memory && `${number((parseSize(memory) / 2 ** 30) * seconds)} GiB-seconds`,
    ]
      .filter(Boolean)
      .join(", "),
    Creating: stats?.progress,
    Memory: stats && share("Memory", stats.memory_bytes, memory),
    Disk: stats && share("Disk", stats.disk_bytes, disk),
    "CPU time": stats?.cpu_time && roughly(parseFloat(stats.cpu_time)),
    Processes: stats && number(stats.processes),
    "Ran out of": stats?.limits_hit.join(", "),
    "Was refused": stats?.refusals
      .slice(0, 10)
      .map((it) =>
        h("p", code(it.destination), muted(` ${count(it.count, "time")}: ${it.reason}`)),
      ),
    Now: !stats && !lease.end_time && muted("Its provider reports no figures at the moment."),
  });
}

/** A caller's key cannot read the log, so it gets the times that the lease itself has. */
function timeline(lease, history) {
  const own = [
    ["lease_ended", lease.end_time, word(lease.end_reason, "END_REASON")],
    ["sandbox_recovered", lease.recover_time],
    ["lease_acquiring", lease.create_time],
  ];
  const events =
    history?.events ??
    own
      .filter(([, time]) => time)
      .map(([type, create_time, reason]) => ({ type, create_time, reason }));
  return [
    table(
      events,
      {
        Time: (it) => h("time", exactly(it.create_time)),
        Event: (it) => it.type.replaceAll("_", " "),
        Detail: (it) => [it.type.startsWith("command_") && [code(it.subject), " "], it.reason],
      },
      { key: (it) => it.cursor ?? it.type, ifEmpty: "Its events are older than the log keeps." },
    ),
    history?.next_page_token &&
      h("p", link(url(["events"], { lease: lease.id }), "All its events")),
  ];
}

const renew = (lease) =>
  ask("Renew the lease", {
    fields: [
      new Field("ttl", "For", {
        kind: "duration",
        value: lease.ttl,
        required: true,
        hint: "From now. This also becomes its TTL.",
      }),
    ],
    action: "Renew",
    run: async ({ ttl }) => [
      "It now expires ",
      when((await call("LeaseService/RenewLease", { lease_id: lease.id, ttl })).lease.expire_time),
      ".",
    ],
  });

function fork(lease) {
  // So that trying again after a lost answer makes no more children.
  let attemptId;
  ask("Fork the lease", {
    text: "Each child is a new lease with a copy of this one's files, and lasts for one TTL unless it is renewed.",
    fields: [new Field("count", "Children", { kind: "number", value: 1, required: true })],
    action: "Fork",
    async run({ count }) {
      attemptId ??= crypto.getRandomValues(new Uint32Array(3)).join("-");
      const request = { lease_id: lease.id, count, request_id: `console-${attemptId}-${count}` };
      const { leases } = await call("LeaseService/ForkLease", request).catch((error) => {
        if (!error.isOutage) attemptId = null;
        throw error;
      });
      tell(
        "Its children",
        h(
          "ul",
          leases.map((it) => h("li", idLink("leases", it.id))),
        ),
      );
    },
  });
}

const capture = (lease) =>
  ask("Capture a template", {
    text: "The lease runs on. The template shows under its environment, where it can be made the current one.",
    fields: [new Field("label", "Label")],
    action: "Capture",
    run: async ({ label }) =>
      `Captured ${(await call("TemplateService/CaptureTemplate", { lease_id: lease.id, label })).template.label}.`,
  });

const release = (lease) =>
  ask(`Release ${shortId(lease.id)}`, {
    text: "Its commands end, and unless its sandbox is kept, all its files are destroyed.",
    fields: [
      lease.reuse_key &&
        new Field("keep", "Its sandbox", {
          kind: "choice",
          value:
            lease.on_expiry === "KEEP_MODE_UNSPECIFIED" ? "KEEP_MODE_STOPPED" : lease.on_expiry,
          choices: [
            ["KEEP_MODE_STOPPED", "Keep it stopped"],
            ["KEEP_MODE_RUNNING", "Keep it running"],
            ["KEEP_MODE_FROZEN", "Keep it frozen"],
            [undefined, "Destroy it"],
          ],
        }),
    ],
    action: "Release",
    tone: "danger",
    run: ({ keep }) =>
      call("LeaseService/ReleaseLease", { lease_id: lease.id, keep }).then(() => "Released."),
  });
