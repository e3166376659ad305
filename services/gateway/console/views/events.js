// The event log.

import { read } from "../api.js";
import { h } from "../dom.js";
import { exactly, shortId } from "../format.js";
import { param } from "../page.js";
import {
  code,
  environmentLink,
  filters,
  heading,
  idLink,
  muted,
  pager,
  paging,
  table,
  tenantFilter,
} from "../widgets.js";

export async function events() {
  const types = param("type")
    .toLowerCase()
    .split(",")
    .map((it) => it.trim().replaceAll(" ", "_"))
    .filter(Boolean);
  const filter = {
    tenant: param("tenant"),
    environment: param("environment"),
    lease_id: param("lease"),
    resource_id: param("sandbox"),
    types,
  };
  const page = await read("EventService/ListEvents", { filter, ...paging(100) });
  return [
    heading("Events"),
    filters(
      ["type", "Type", "lease_ended"],
      ["environment", "Environment", "all"],
      ["lease", "Lease", "its whole id"],
      ["sandbox", "Sandbox", "its whole id"],
      tenantFilter(),
    ),
    table(
      page.events,
      {
        Time: (it) => h("time", exactly(it.create_time)),
        Type: (it) => h("span.word", it.type),
        Environment: environmentLink,
        About: (it) => idLink("leases", it.lease_id) || idLink("cleanup", it.resource_id),
        // The subject of a change in the ledger is only its provider.
        Detail: (it) => [
          !/^(sandbox|template)_/.test(it.type) && it.subject && [code(it.subject), " "],
          it.reason,
        ],
        By: (it) =>
          it.actor.startsWith("key:")
            ? h("span.word", { title: it.actor }, "key ", code(shortId(it.actor.slice(4))))
            : muted(it.actor),
      },
      {
        key: (it) => it.cursor,
        ifEmpty: "No event matches. Types and names must match whole, and old events are pruned.",
      },
    ),
    pager(page),
  ];
}
