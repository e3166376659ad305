// Creating or editing an environment. The fields of its config come from its provider's schema.

import { call, read } from "../api.js";
import { form, toast } from "../dialogs.js";
import { h, nodes } from "../dom.js";
import { Field, valuesOf } from "../fields.js";
import { can, go, url } from "../page.js";
import { configForm } from "../schema.js";
import { code, empty, heading, linkButton, notice } from "../widgets.js";
import { edit } from "./environment.js";

const RETRY_MS = 2000;

/** Each field of the spec: its name, label, kind and hint, and the capability that it needs. */
const GROUPS = {
  Sandboxes: [
    ["image", "Image", "text", "Empty means the provider's own.", "IMAGE"],
    ["cpu", "CPU", "number", "Cores. Empty means the provider's default.", "CPU_LIMIT"],
    [
      "memory",
      "Memory",
      "text",
      "Such as 2GiB. Empty means the provider's default.",
      "MEMORY_LIMIT",
    ],
    ["disk", "Disk", "text", "Such as 10GiB.", "DISK_LIMIT"],
    ["egress", "Egress", "lines", "none, public, or hosts such as *.example.com:443.", "EGRESS"],
    [
      "allowed_images",
      "Other images",
      "lines",
      "Those that an acquire may choose, such as python:*.",
      "IMAGE",
    ],
  ],
  Leases: [
    ["default_ttl", "TTL", "duration", "For a lease that names none. Empty means 15m."],
    ["max_ttl", "Longest TTL", "duration", "Empty means 24h."],
    ["keep_duration", "Kept for", "duration", "Under a reuse key. Empty means 24h."],
    ["sleep_after", "Sleep after", "duration", "Idle this long. Empty means never."],
    ["max_sandboxes", "Quota", "number", "The most sandboxes at once."],
    ["warm_pool_size", "Warm pool", "number", "How many to keep ready."],
  ],
  Prices: [
    ["price_per_hour", "A sandbox-hour", "number", "A change holds from now on."],
    ["price_per_cpu_hour", "A core-hour", "number"],
    ["price_per_gib_hour", "A GiB-hour of memory", "number"],
  ],
  "Variables and secrets": [
    ["env", "Variables", "pairs", "For every command. They are stored in clear."],
    ["secret_env", "Secret variables", "pairs", "Each value is the name of a secret."],
    ["secrets", "Credentials", "pairs", "For the provider. Each value is the name of a secret."],
  ],
  Templates: [
    ["max_snapshots", "Most snapshots", "number", "Empty means 20.", "TEMPLATES"],
    ["max_snapshot_ttl", "Longest snapshot", "duration", "Empty means 7d.", "TEMPLATES"],
    [
      "template_environments",
      "Templates of",
      "lines",
      "Other environments whose templates may be used.",
      "TEMPLATES",
    ],
  ],
  Deletion: [["protected", "Refuse to delete it", "check"]],
};

const fieldset = (legend, fields) =>
  fields.length > 0 &&
  h(
    "fieldset",
    h("legend", legend),
    h(
      "div.fields",
      fields.map((it) => it.element),
    ),
  );

function specFields(old) {
  const make = ([name, label, kind, hint, needs]) => {
    // Zero is how the API says that most numbers are unset.
    const value = name === "max_snapshots" ? old[name] : old[name] || undefined;
    const example = name.startsWith("secret") ? "NAME=NAME_OF_A_SECRET" : { duration: "" }[kind];
    return Object.assign(new Field(name, label, { kind, hint, value, example }), { needs });
  };
  return Object.entries(GROUPS).map(([legend, rows]) => [legend, rows.map(make)]);
}

const allProviders = async () =>
  (await read("ProviderService/ListProviders", { page_size: 1000 })).providers;

const latestSpec = async (tenant, name) =>
  (await read("EnvironmentService/GetEnvironment", { tenant, name }, true)).environment.spec;

/** An edit replaces a field whole, and so would undo what another has changed in it since the form was drawn. */
async function save(tenant, name, old, spec) {
  if (Object.keys(spec).length === 0) throw new Error("nothing was changed");
  const latest = await latestSpec(tenant, name);
  const sorted = (_, it) => (it?.constructor === Object ? Object.entries(it).sort() : it);
  const moved = Object.keys(spec).find(
    (it) => JSON.stringify(old[it], sorted) !== JSON.stringify(latest[it], sorted),
  );
  if (moved)
    throw new Error(
      `someone else has just changed its ${moved}; reload the page, and edit it again`,
    );
  return edit({ tenant, name }, spec);
}

export async function environmentForm(tenant, name) {
  const [old, atFirst] = await Promise.all([name ? latestSpec(tenant, name) : {}, allProviders()]);
  const title = heading(name ? `Edit ${name}` : "New environment");
  if (atFirst.length === 0) {
    return [
      title,
      empty(
        "There is no provider yet. An operator registers one with ",
        code("leasehold provider add"),
        ".",
      ),
    ];
  }
  const providers = new Map(atFirst.map((it) => [it.name, it]));
  const choices = atFirst.map((it) => [it.name, it.name]);
  const chooser = new Field("provider", "Provider", {
    kind: "choice",
    choices,
    value: old.provider,
    onchange: choose,
  });
  const own = [
    new Field("name", "Name", { required: true }),
    can("operator") && new Field("tenant", "Tenant", { example: "default" }),
  ];
  const identity = name ? [] : own.filter(Boolean);
  const [groups, configs, body] = [specFields(old), new Map(), h("div")];
  let offered, timer;

  function choose() {
    const provider = providers.get(chooser.value);
    // A setting that it cannot take stays in sight while it has a value, so that it can be cleared.
    const fits = ({ needs, typed }) =>
      !needs ||
      !provider.ready ||
      provider.capabilities.includes(needs) ||
      (needs !== "TEMPLATES" && typed);
    if (provider.ready && !configs.has(provider.name)) {
      configs.set(
        provider.name,
        configForm(
          provider.config_schema,
          provider.name === old.provider ? (old.config ?? {}) : {},
        ),
      );
    }
    offered = groups.flatMap(([, fields]) => fields.filter(fits));
    const focused = document.activeElement;
    body.replaceChildren(
      ...nodes(
        !provider.ready &&
          notice("warn", `Its config shows here once its worker is back: ${provider.problem}`),
        fieldset(`Config of ${provider.name}`, configs.get(provider.name)?.fields ?? []),
        groups.map(([legend, fields]) => fieldset(legend, fields.filter(fits))),
      ),
    );
    focused.focus();
    clearTimeout(timer);
    if (!provider.ready) timer = setTimeout(awaitWorker, RETRY_MS);
  }

  async function awaitWorker() {
    for (const it of await allProviders().catch(() => [])) providers.set(it.name, it);
    if (providers.get(chooser.value).ready) choose();
    else if (body.isConnected) timer = setTimeout(awaitWorker, RETRY_MS);
  }

  async function submit() {
    const [spec, config] = [
      valuesOf(offered.filter((it) => it.isChanged)),
      configs.get(chooser.value),
    ];
    if (!name || chooser.isChanged) spec.provider = chooser.value;
    if (spec.provider || config?.fields.some((it) => it.isChanged)) spec.config = config?.value();
    const saved = await (name
      ? save(tenant, name, old, spec)
      : call("EnvironmentService/CreateEnvironment", { ...valuesOf(identity), spec }));
    toast(
      name ? "Saved." : "Created.",
      saved.outdated_kept_sandboxes > 0 && " Sandboxes with a reuse key stay as they were made.",
    );
    go(url(["environments", saved.environment.tenant, saved.environment.name]));
  }

  choose();
  const cancel = linkButton(
    "Cancel",
    url(name ? ["environments", tenant, name] : ["environments"]),
  );
  return [
    title,
    form([fieldset("Environment", [...identity, chooser]), body], {
      action: name ? "Save" : "Create",
      cancel,
      submit,
    }),
  ];
}
