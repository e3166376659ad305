// The list of leases.

import { read } from "../api.js";
import { h } from "../dom.js";
import { word } from "../format.js";
import { param } from "../page.js";
import {
  badge,
  code,
  environmentLink,
  filters,
  heading,
  idLink,
  pager,
  paging,
  table,
  tags,
  tenantFilter,
  when,
} from "../widgets.js";

const ID_PREFIX = /^[0-9a-f]{4,8}$|^[0-9a-f]{8}-[0-9a-f-]{0,27}$/;

export function leaseBadge(lease) {
  if (lease.asleep) return badge("asleep");
  return badge(word(lease.end_reason, "END_REASON") || word(lease.state, "LEASE_STATE"));
}

/** The filters that a search may stand for. Each has an index, which a search for a part of a word would not. */
function readings(text) {
  const at = text.indexOf("=");
  const label = at > 0 && { labels: { [text.slice(0, at)]: text.slice(at + 1) } };
  const [id_prefix] = text.toLowerCase().split("…");
  const id = ID_PREFIX.test(id_prefix) && { id_prefix, include_ended: true };
  return [label, id, { holder: text }].filter(Boolean);
}

export async function leases() {
  const request = {
    tenant: param("tenant"),
    environment: param("environment"),
    include_ended: param("show") === "all",
    ...paging(),
  };
  let page;
  for (const reading of readings(param("search"))) {
    page = await read("LeaseService/ListLeases", { ...request, ...reading });
    if (page.leases.length > 0) break;
  }
  const isFiltered = ["search", "environment", "tenant"].some(param);
  return [
    heading("Leases"),
    filters(
      ["search", "Search", "holder, KEY=VALUE or id"],
      ["environment", "Environment", "all"],
      tenantFilter(),
      ["show", "Show", { "": "Open leases", all: "Ended ones too" }],
    ),
    table(
      page.leases,
      {
        Lease: (it) => idLink("leases", it.id),
        State: leaseBadge,
        Environment: environmentLink,
        Holder: (it) => it.holder && h("bdi", it.holder),
        Labels: (it) => tags(it.labels),
        Acquired: (it) => when(it.create_time),
        Ends: (it) => when(it.end_time ?? it.expire_time),
      },
      {
        ifEmpty: isFiltered
          ? "No lease matches. Holders, labels and names must match whole. Try showing ended ones too."
          : [
              "There are no leases to show. ",
              code("leasehold lease acquire ENVIRONMENT"),
              " makes one, and it shows here at once.",
            ],
      },
    ),
    pager(page),
  ];
}
