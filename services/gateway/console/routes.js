// Which view a URL stands for. A view is an async function of the parts of its path, and returns its nodes.

import { ROOT, can, url } from "./page.js";
import { cleanup, cleanups } from "./views/cleanup.js";
import { deletion } from "./views/deletion.js";
import { environmentForm } from "./views/environment-form.js";
import { environment } from "./views/environment.js";
import { environments } from "./views/environments.js";
import { events } from "./views/events.js";
import { keys } from "./views/keys.js";
import { lease } from "./views/lease.js";
import { leases } from "./views/leases.js";
import { overview } from "./views/overview.js";
import { secrets } from "./views/secrets.js";
import { usage } from "./views/usage.js";
import { empty, heading, link } from "./widgets.js";

/** Each path, the least role that may see it, its view, and its name in the menu. */
export const ROUTES = [
  ["", "admin", overview, "Overview"],
  ["leases", "caller", leases, "Leases"],
  ["leases/*", "caller", lease],
  ["leases/*/*", "caller", lease],
  ["cleanup", "admin", cleanups, "Cleanup"],
  ["cleanup/*", "admin", cleanup],
  ["environments", "caller", environments, "Environments"],
  ["environments/new", "admin", environmentForm],
  ["environments/*/*", "caller", environment],
  ["environments/*/*/edit", "admin", environmentForm],
  ["environments/*/*/delete", "admin", deletion],
  ["usage", "admin", usage, "Usage"],
  ["events", "admin", events, "Events"],
  ["secrets", "admin", secrets, "Secrets"],
  ["keys", "operator", keys, "Keys"],
];

export function currentView() {
  const path = location.pathname.slice(ROOT.length + 1).replace(/\/$/, "");
  for (const [pattern, role, view] of ROUTES) {
    const match = path.match(`^${pattern.replaceAll("*", "([^/]+)")}$`);
    if (!match) continue;
    if (can(role)) return view(...match.slice(1).map(decodeURIComponent));
    if (path === "") return leases();
    return [
      heading("Not for this key"),
      empty(`This page needs the role ${role}. Sign in with such a key.`),
    ];
  }
  return [
    heading("No such page"),
    empty("Check the address, or ", link(url([]), "start over"), "."),
  ];
}
