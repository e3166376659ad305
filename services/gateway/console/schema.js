// A provider's config as a form, made from its JSON Schema.

import { Field } from "./fields.js";

const MAX_DEPTH = 3;

/** Follows a reference, and looks through an "or null". */
function resolve(root, schema = {}) {
  const options = (schema.anyOf ?? schema.allOf ?? []).filter((it) => it.type !== "null");
  const target = schema.$ref
    ?.split("/")
    .slice(1)
    .reduce((parent, key) => parent?.[key], root);
  const whole = {
    ...(target ?? (options.length === 1 ? resolve(root, options[0]) : {})),
    ...schema,
  };
  return {
    ...whole,
    type: [whole.type]
      .flat()
      .filter((it) => it !== "null")
      .join(),
  };
}

/** What no plain control fits is edited as JSON. */
function fieldOf(root, schema, path, value) {
  const usual = typeof (schema.default ?? {}) === "object" ? "" : String(schema.default);
  const make = (options) =>
    new Field(path, path.join("."), { value, hint: schema.description, ...options });
  const allowed =
    schema.type === "boolean"
      ? [true, false]
      : (schema.enum ?? schema.oneOf?.map((it) => it.const));
  if (allowed?.every((it) => it !== undefined)) {
    const choices = allowed.filter((it) => it !== null).map((it) => [it, String(it)]);
    return make({
      kind: "choice",
      choices: [[undefined, usual ? `default (${usual})` : "default"], ...choices],
    });
  }
  const item = resolve(root, schema.items ?? schema.additionalProperties);
  if (item.type === "string") return make({ kind: schema.type === "array" ? "lines" : "pairs" });
  const kind = { string: "text", integer: "number", number: "number" }[schema.type] ?? "json";
  const shape =
    schema.items &&
    item.properties &&
    `[{${Object.keys(item.properties)
      .map((it) => `"${it}": …`)
      .join(", ")}}]`;
  return make({ kind, example: usual || shape || undefined });
}

function fieldsOf(root, schema, path, values) {
  return Object.entries(schema.properties ?? {}).flatMap(([key, raw]) => {
    const [inner, at] = [resolve(root, raw), [...path, key]];
    return inner.properties && at.length < MAX_DEPTH
      ? fieldsOf(root, inner, at, values?.[key])
      : fieldOf(root, inner, at, values?.[key]);
  });
}

/** A copy of `object` that has `value` at `path`. An object that this leaves empty is left out. */
function withValue(object, [key, ...rest], value) {
  const whole = {
    ...object,
    [key]: rest.length > 0 ? withValue(object?.[key], rest, value) : value,
  };
  return Object.values(whole).some((it) => it !== undefined) ? whole : undefined;
}

/** The fields for a config, and how to read it from them. Keys that the schema lacks are left as they are. */
export function configForm(schema, old) {
  if (!schema?.properties && schema?.additionalProperties !== false) {
    const whole = new Field("config", "Config", {
      kind: "json",
      value: Object.keys(old).length > 0 ? old : undefined,
    });
    return { fields: [whole], value: () => whole.value };
  }
  const fields = fieldsOf(schema, schema, [], old);
  const changed = () => fields.filter((it) => it.isChanged);
  return {
    fields,
    value: () => changed().reduce((config, it) => withValue(config, it.name, it.value), old),
  };
}
