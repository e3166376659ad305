// The fields of forms: how each kind of value is shown, and read back.

import { h } from "./dom.js";
import { duration, parseDuration } from "./format.js";

const lines = (text) =>
  text
    .split("\n")
    .map((it) => it.trim())
    .filter(Boolean);

function parseNumber(text) {
  if (!Number.isFinite(Number(text))) throw new Error("it must be a number, such as 2 or 0.5");
  return Number(text);
}

function parsePair(line) {
  const at = line.indexOf("=");
  if (at < 1) throw new Error("write each line as NAME=VALUE");
  return [line.slice(0, at).trim(), line.slice(at + 1)];
}

/** `parse` never gets an empty text, which stands for no value. */
const KINDS = {
  text: { show: String, parse: String },
  number: { show: String, parse: parseNumber },
  duration: { show: duration, parse: parseDuration, example: "15m" },
  lines: { show: (it) => it.join("\n"), parse: lines, isLong: true, example: "one to a line" },
  pairs: {
    show: (it) =>
      Object.entries(it)
        .map((pair) => pair.join("="))
        .join("\n"),
    parse: (text) => Object.fromEntries(lines(text).map(parsePair)),
    isLong: true,
    example: "NAME=VALUE, one to a line",
  },
  json: {
    show: (it) => JSON.stringify(it, null, 2),
    parse: JSON.parse,
    isLong: true,
    example: "JSON",
  },
  secret: { show: String, parse: String, isLong: true, keepsSpaces: true },
};

/**
 * One labelled control. `kind` is one of KINDS, `check`, or `choice` with `choices`, a list of values and
 * their texts.
 */
export class Field {
  constructor(
    name,
    label,
    { kind = "text", value, hint, example, choices, required, onchange } = {},
  ) {
    Object.assign(this, { name, label, kind, choices });
    const id = `field-${(Field.made = (Field.made ?? 0) + 1)}`;
    const common = { id, required, onchange, "aria-describedby": hint && `${id}-hint` };
    if (kind === "check") {
      this.control = h("input", { ...common, type: "checkbox", checked: Boolean(value) });
    } else if (kind === "choice") {
      this.control = h(
        "select",
        common,
        choices.map(([it, text]) => h("option", { selected: it === value }, text)),
      );
    } else {
      // Lines cannot hold every list or map, such as a value that has a line break.
      const survives = () =>
        JSON.stringify(KINDS[kind].parse(KINDS[kind].show(value))) === JSON.stringify(value);
      if (value != null && (kind === "lines" || kind === "pairs") && !holds(survives))
        this.kind = "json";
      const { show, isLong, example: usual } = KINDS[this.kind];
      const attributes = {
        ...common,
        placeholder: example ?? usual,
        autocomplete: "off",
        autocapitalize: "off",
        spellcheck: "false",
      };
      this.control = h(isLong ? "textarea" : "input", attributes);
      this.control.value = value == null ? "" : show(value);
    }
    this.first = this.typed;
    this.element = h(
      `div.field.is-${kind}`,
      h("label", { for: id }, label),
      this.control,
      hint && h("small", { id: `${id}-hint` }, hint),
    );
  }

  get typed() {
    if (this.kind === "check") return this.control.checked;
    return this.kind === "choice" ? this.control.selectedIndex : this.control.value;
  }

  get isChanged() {
    return this.typed !== this.first;
  }

  /** `undefined` if it is empty. It throws, and takes the focus, if what was typed makes no sense. */
  get value() {
    if (this.kind === "check") return this.typed;
    if (this.kind === "choice") return this.choices[this.typed]?.[0];
    const { parse, keepsSpaces } = KINDS[this.kind];
    const text = keepsSpaces ? this.typed : this.typed.trim();
    try {
      return text === "" ? undefined : parse(text);
    } catch (error) {
      this.control.focus();
      throw new Error(`${this.label}: ${error.message}`, { cause: error });
    }
  }
}

function holds(check) {
  try {
    return check();
  } catch {
    return false;
  }
}

export const valuesOf = (fields) => Object.fromEntries(fields.map((it) => [it.name, it.value]));
