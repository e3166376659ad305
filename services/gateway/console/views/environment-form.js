// Creating or editing an environment. The fields of its config come from its provider's schema.

import { call } from "../api.js";
import { form, toast } from "../dialogs.js";
import { h } from "../dom.js";
import { Field, fieldsOfSchema, valuesOf } from "../fields.js";
import { can, go, url } from "../page.js";
import { code, empty, heading, linkButton, notice } from "../widgets.js";
import { edit } from "./environment.js";

/** Each field of the spec: its name, label, kind and hint, and the capability that it needs. */
const GROUPS = {
  Sandboxes: [
    ["image", "Image", "text", "Empty means the provider's own.", "IMAGE"],
    ["cpu", "CPU", "number", "The most cores.", "CPU_LIMIT"],
    ["memory", "Memory", "text", "Such as 2GiB.", "MEMORY_LIMIT"],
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
    ["default_ttl", "TTL", "duration", "For a lease that names none."],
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

/** The config's fields, and how to read it from them. Keys that the schema lacks are left as they are. */
function configOf(provider, old) {
  if (!provider.config_schema?.properties) {
    const whole = new Field("config", "Config", {
      kind: "json",
      value: Object.keys(old).length > 0 ? old : undefined,
    });
    return {
      fields:
        provider.ready && !whole.first && provider.config_schema?.additionalProperties === false
          ? []
          : [whole],
      read: () => whole.value,
    };
  }
  const fields = fieldsOfSchema(provider.config_schema, old);
  return { fields, read: () => ({ ...old, ...valuesOf(fields.filter((it) => it.isChanged)) }) };
}

export async function environmentForm(read, tenant, name) {
  const [{ providers }, found] = await Promise.all([
    read("ProviderService/ListProviders", { page_size: 1000 }),
    name && read("EnvironmentService/GetEnvironment", { tenant, name }),
  ]);
  const title = heading(name ? `Edit ${name}` : "New environment");
  if (providers.length === 0)
    return [
      title,
      empty(
        "There is no provider yet. An operator registers one with ",
        code("leasehold provider add"),
        ".",
      ),
    ];
  const old = found?.environment.spec ?? {};

  // Zero is how the API says that most numbers are unset.
  const valueOf = (field) => (field === "max_snapshots" ? old[field] : old[field] || undefined);
  const groups = Object.entries(GROUPS).map(([legend, rows]) => [
    legend,
    rows.map(([field, label, kind, hint, needs]) =>
      Object.assign(
        new Field(field, label, {
          kind,
          hint,
          value: valueOf(field),
          example: kind === "duration" ? "" : undefined,
        }),
        { needs },
      ),
    ),
  ]);
  const choices = providers.map((it) => [it.name, it.ready ? it.name : `${it.name} (down)`]);
  const chooser = new Field("provider", "Provider", {
    kind: "choice",
    choices,
    value: old.provider,
    onchange: () => choose(),
  });
  const identity = name
    ? []
    : [
        new Field("name", "Name", { required: true }),
        can("operator") && new Field("tenant", "Tenant", { example: "default" }),
      ].filter(Boolean);
  const body = h("div");
  let config, offered;

  function choose() {
    const provider = providers.find((it) => it.name === chooser.value);
    const fits = (it) =>
      !it.needs ||
      !provider.ready ||
      provider.capabilities.includes(it.needs) ||
      (it.needs !== "TEMPLATES" && it.typed);
    config = configOf(provider, provider.name === old.provider ? (old.config ?? {}) : {});
    offered = groups.flatMap(([, fields]) => fields.filter(fits));
    const parts = [
      !provider.ready &&
        notice(
          "warn",
          `Its worker is down, so its config cannot be checked or changed now: ${provider.problem}`,
        ),
      fieldset(`Config of ${provider.name}`, config.fields),
      ...groups.map(([legend, fields]) => fieldset(legend, fields.filter(fits))),
    ];
    body.replaceChildren(...parts.filter(Boolean));
  }

  async function submit() {
    // Only what was changed here is sent, so that another's edit of the rest stands.
    const spec = valuesOf(offered.filter((it) => it.isChanged));
    if (!name || chooser.isChanged) spec.provider = chooser.value;
    if (spec.provider || config.fields.some((it) => it.isChanged)) spec.config = config.read();
    if (name && Object.keys(spec).length === 0) throw new Error("nothing was changed");
    const saved = await (name
      ? edit({ tenant, name }, spec)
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

environmentForm.isStill = true;
