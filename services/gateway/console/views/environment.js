// One environment, with its warm pool and its templates.

import { call, read } from "../api.js";
import { ask } from "../dialogs.js";
import { h } from "../dom.js";
import { Field } from "../fields.js";
import { duration, word } from "../format.js";
import { can, refresh, url } from "../page.js";
import {
  actions,
  badge,
  button,
  code,
  facts,
  heading,
  link,
  linkButton,
  muted,
  notice,
  section,
  stateOf,
  table,
  tags,
  when,
} from "../widgets.js";
import { prices } from "./environments.js";
import { budgetNotice } from "./overview.js";

const PROBE_MS = 60_000;
const probes = new Map();

/** The worker's last answer about an environment. That can be slow, so no view waits for it. */
function probe(tenant, name, revision = "any") {
  const key = `${tenant}/${name}/${revision}`;
  const last = probes.get(key) ?? { time: 0 };
  if (can("admin") && Date.now() - last.time > PROBE_MS) {
    // A shared answer may be about the revision before.
    const isFresh = last.time === 0;
    probes.set(key, Object.assign(last, { time: Date.now() }));
    read("EnvironmentService/ProbeEnvironment", { tenant, name }, isFresh).then(
      (answer) => {
        // A failure is asked about again sooner.
        Object.assign(last, { answer, time: Date.now() - (answer.ok ? 0 : 0.9 * PROBE_MS) });
        refresh();
      },
      () => probes.delete(key),
    );
  }
  return last.answer;
}

export const canCapture = ({ tenant, environment }) =>
  can("admin") && Boolean(probe(tenant, environment)?.capabilities.includes("TEMPLATES"));

/** Replaces the fields that `spec` has, also those that are undefined. */
export function edit({ tenant, name }, spec) {
  // In JSON, a mask's paths are in camel case.
  const update_mask = Object.keys(spec)
    .join()
    .replace(/_(.)/g, (_, letter) => letter.toUpperCase());
  return call("EnvironmentService/UpdateEnvironment", { tenant, name, spec, update_mask });
}

export async function environment(tenant, name) {
  const scope = { tenant, environment: name };
  const [{ environment: it }, unleased, { templates }, { budgets = [] }] = await Promise.all([
    read("EnvironmentService/GetEnvironment", { tenant, name }),
    read("SandboxService/ListSandboxes", {
      ...scope,
      states: ["RESOURCE_STATE_CREATING", "RESOURCE_STATE_IDLE"],
      page_size: 1000,
    }),
    read("TemplateService/ListTemplates", { ...scope, page_size: 1000 }),
    can("admin") && read("UsageService/ListBudgets", { tenant, page_size: 1000 }),
  ]);
  const isPressing = (budget) =>
    ["", name].includes(budget.environment) && budget.state !== "BUDGET_STATE_WITHIN";
  const answer = probe(tenant, name, it.revision);
  const path = ["environments", tenant, name];
  return [
    heading(name, {
      beside: badge(word(it.state, "ENVIRONMENT_STATE")),
      buttons: [
        linkButton("Its leases", url(["leases"], scope)),
        can("admin") && [
          linkButton("Its usage", url(["usage"], scope)),
          linkButton("Edit", url([...path, "edit"])),
          linkButton("Delete", url([...path, "delete"]), "danger"),
        ],
      ],
    }),
    budgets.filter(isPressing).map(budgetNotice),
    answer?.problem && notice("bad", `It does not work now. ${answer.problem}`),
    h(
      "div.columns",
      section("Recipe", recipe(it, answer)),
      section("Warm pool", pool(it, unleased), can("admin") && button("Resize", () => resize(it))),
    ),
    (answer?.capabilities.includes("TEMPLATES") || templates.length > 0) &&
      section("Templates", templateTable(it, templates)),
  ];
}

function recipe({ spec, ...it }, answer) {
  const own = {
    image: spec.image,
    cpu: spec.cpu,
    memory: spec.memory,
    disk: spec.disk,
    egress: spec.egress.join(", "),
  };
  return facts({
    Tenant: it.tenant,
    Provider: [spec.provider, muted(answer?.worker && ` ${answer.worker}`)],
    Account: it.account,
    Revision: [it.revision, muted(", made "), when(it.update_time)],
    Settings: tags(
      answer?.ok
        ? answer.settings
        : Object.fromEntries(Object.entries(own).filter(([, value]) => value)),
    ),
    Config:
      Object.keys(spec.config ?? {}).length > 0 &&
      h("pre", { tabindex: 0 }, JSON.stringify(spec.config, null, 2)),
    Variables: tags(spec.env),
    Secrets: tags({ ...spec.secrets, ...spec.secret_env }),
    TTL: `${duration(spec.default_ttl)}, and at most ${duration(spec.max_ttl)}`,
    "Kept for": duration(spec.keep_duration),
    "Sleeps after": duration(spec.sleep_after),
    Quota: spec.max_sandboxes || "none",
    "Price an hour": prices(spec) || "none",
    Protected: spec.protected && "yes",
  });
}

function pool({ spec }, { sandboxes, next_page_token }) {
  const counted = (state, isUsed) => {
    const found = sandboxes.filter(
      (it) => it.state === `RESOURCE_STATE_${state}` && Boolean(it.lease_id) === isUsed,
    ).length;
    return next_page_token ? `at least ${found}` : found;
  };
  return facts({
    Size: spec.warm_pool_size || "none: each acquire waits for a new sandbox",
    Ready: counted("IDLE", false),
    "Being made": counted("CREATING", false),
    "Kept for reuse": counted("IDLE", true),
  });
}

const resize = (environment) =>
  ask("Resize the warm pool", {
    fields: [
      new Field("warm_pool_size", "Sandboxes to keep ready", {
        kind: "number",
        value: environment.spec.warm_pool_size,
        hint: "They cost as much as leased ones.",
      }),
    ],
    action: "Resize",
    run: (spec) => edit(environment, spec).then(() => "Resized."),
  });

function templateTable(environment, templates) {
  const use = (id) =>
    ask(id ? "Use this template" : "Use no template", {
      text: "New sandboxes start differently from now on, and the warm pool is replaced. Leased and kept sandboxes stay.",
      action: "Change",
      run: () => edit(environment, { template_id: id }).then(() => "Changed."),
    });
  const remove = (it) =>
    ask("Delete the template", {
      text: [code(it.label), " cannot be brought back. Sandboxes that were made from it stay."],
      action: "Delete",
      tone: "danger",
      run: () =>
        call("TemplateService/DeleteTemplate", { template_id: it.id }).then(
          () => "Its cleanup has begun.",
        ),
    });
  const buttons = (it) => {
    if (it.current) return can("admin") && button("Stop using", () => use(""));
    return (
      it.state === "RESOURCE_STATE_READY" && [
        can("admin") && !it.snapshot && button("Use", () => use(it.id)),
        (can("admin") || it.snapshot) && button("Delete", () => remove(it), "danger"),
      ]
    );
  };
  return table(
    templates,
    {
      Label: (it) => it.label,
      State: (it) => (it.current ? badge("current") : stateOf(it)),
      Kind: (it) => (it.snapshot ? "snapshot" : "template"),
      Captured: (it) => when(it.create_time),
      Expires: (it) => when(it.expire_time),
      _Actions: (it) => actions(buttons(it)),
    },
    {
      ifEmpty: [
        "There is none. Install what you need in ",
        link(
          url(["leases"], { tenant: environment.tenant, environment: environment.name }),
          "one of its leases",
        ),
        ", and capture that.",
      ],
    },
  );
}
