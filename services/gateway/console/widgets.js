// The parts that views are made of.

import { h, nodes } from "./dom.js";
import { exactly, fromNow, sentence, shortId, word } from "./format.js";
import { address, can, go, here, param, url } from "./page.js";

const TONES = {
  good: ["active", "ready", "leased", "running", "within", "gone", "current"],
  busy: ["acquiring", "creating", "parking", "asleep", "unconfirmed"],
  warn: ["pending cleanup", "deleting", "near", "expired"],
  bad: ["down", "stuck", "abandoned", "failed", "lost", "reached", "revoked"],
};

export const badge = (
  text,
  tone = Object.keys(TONES).find((it) => TONES[it].includes(text)) ?? "plain",
) => h(`span.badge.${tone}`, text);

export const stateOf = (resource) =>
  badge(resource.stuck ? "stuck" : word(resource.state, "RESOURCE_STATE"));

export const link = (href, ...content) => h("a", { href }, content);
export const code = (text) => text && h("code", text);
export const muted = (text) => text && h("span.muted", text);
export const when = (time) =>
  time && h("time", { datetime: time, title: exactly(time) }, fromNow(time));

export const idLink = (view, id) =>
  id && h("a.id", { href: url([view, id]), title: id }, shortId(id));

export const environmentLink = ({ tenant, environment }) =>
  environment &&
  link(
    url(["environments", tenant, environment]),
    can("operator") && tenant !== "default" ? `${tenant}/${environment}` : environment,
  );

export const tags = (pairs) =>
  Object.entries(pairs)
    .sort()
    .map(([key, value]) => h("span.tag", h("bdi", key), "=", h("bdi", value)));

/** `tone` is `primary` or `danger`. */
export const button = (text, onclick, tone = "plain") =>
  h(`button.${tone}`, { type: "button", "data-key": text, onclick }, text);

export const linkButton = (text, href, tone = "plain") =>
  h(`a.button.${tone}`, { href, "data-key": text }, text);

export const actions = (...buttons) => h("div.actions", buttons);

export const heading = (title, { beside, buttons } = {}) =>
  h("div.heading", h("h1", title), beside, actions(buttons));

export const section = (title, content, ...buttons) =>
  h("section", { "data-key": title }, h("div.heading", h("h2", title), actions(buttons)), content);

export const notice = (tone, ...content) => h(`div.notice.${tone}`, content);

export const empty = (...content) => h("p.empty", content);

export const problem = (error) => notice("bad", sentence(error.message));

export const tiles = (all) =>
  h(
    "dl.tiles",
    Object.entries(all).map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );

/** Names and values. One without a value is left out. */
export function facts(all) {
  const shown = Object.entries(all).map(([name, value]) => [name, nodes(value)]);
  return h(
    "dl.facts",
    shown.map(
      ([name, value]) =>
        value.length > 0 && h("div", { "data-key": name }, h("dt", name), h("dd", value)),
    ),
  );
}

export const meter = (label, value, max) =>
  h("meter", { "aria-label": label, value, max, low: 0.8 * max, high: 0.999 * max, optimum: 0 });

/**
 * `columns` maps each heading to what draws its cell, or to false. A heading that begins with `#` is of
 * numbers, and one that begins with `_` is not shown.
 */
export function table(items, columns, { key = (it) => it.id, ifEmpty } = {}) {
  if (items.length === 0) return empty(ifEmpty);
  const shown = Object.entries(columns).filter(([, cell]) => cell);
  const style = (name) => ({ "#": ".number", _: ".end" })[name[0]] ?? "";
  const title = (name) => name.replace(/^[#_]/, "");
  const row = (item) =>
    h(
      "tr",
      { "data-key": key(item) },
      shown.map(([name, cell]) =>
        h(
          `td${style(name)}`,
          { "data-label": title(name) },
          nodes(cell(item)).length > 0 && h("div", cell(item)),
        ),
      ),
    );
  return h(
    "div.table",
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          shown.map(([name]) => h(`th${style(name)}`, { scope: "col" }, h("span", title(name)))),
        ),
      ),
      h("tbody", items.map(row)),
    ),
  );
}

/** The fields of a request for the page of a list that the URL names. */
export const paging = (size = 50) => ({ page_size: size, page_token: param("page") });

export function pager({ next_page_token: next }) {
  if (!next && !param("page")) return null;
  return h(
    "nav.actions.pager",
    { "aria-label": "Pages" },
    param("page") && linkButton("First page", here({})),
    next && linkButton("Next page", here({ page: next })),
  );
}

/** `all` maps each text to its URL, or to false. */
export const tabs = (label, all, current) =>
  h(
    "nav.tabs",
    { "aria-label": label },
    Object.entries(all).map(
      ([text, href]) => href && h("a", { href, "aria-current": text === current && "page" }, text),
    ),
  );

/** Controls that set the URL's parameters. Each is a name, a label, and a placeholder or a map of choices. */
export function filters(...controls) {
  const apply = (event) => {
    event.preventDefault();
    const typed = [...new FormData(event.currentTarget)].map(([name, value]) => [
      name,
      value.trim(),
    ]);
    const href = here(Object.fromEntries(typed));
    if (href !== address()) go(href, { isByFilter: true });
  };
  const control = ([name, label, more]) =>
    h(
      "label",
      { "data-key": name },
      h("span", label),
      typeof more === "object"
        ? h(
            "select",
            { name },
            Object.entries(more).map(([value, text]) =>
              h("option", { value, selected: value === param(name) }, text),
            ),
          )
        : h("input", {
            name,
            type: "search",
            value: param(name),
            placeholder: more,
            autocomplete: "off",
            autocapitalize: "off",
            spellcheck: "false",
          }),
    );
  return h(
    "form.filters",
    { role: "search", onsubmit: apply, onchange: apply },
    controls.filter(Boolean).map(control),
    h("button", { type: "submit", hidden: true }, "Apply"),
  );
}

export const tenantFilter = () => can("operator") && ["tenant", "Tenant", "all"];
