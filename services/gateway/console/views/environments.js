// The list of environments.

import { read } from "../api.js";
import { word } from "../format.js";
import { can, param, url } from "../page.js";
import {
  badge,
  code,
  environmentLink,
  filters,
  heading,
  linkButton,
  pager,
  paging,
  table,
  tenantFilter,
} from "../widgets.js";

export function prices(spec) {
  const all = [
    [spec.price_per_hour, "sandbox"],
    [spec.price_per_cpu_hour, "core"],
    [spec.price_per_gib_hour, "GiB"],
  ];
  return all
    .filter(([price]) => price)
    .map(
      ([price, what]) =>
        `${price.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 9 })} a ${what}`,
    )
    .join(" + ");
}

export async function environments() {
  const page = await read("EnvironmentService/ListEnvironments", {
    tenant: param("tenant"),
    ...paging(100),
  });
  return [
    heading("Environments", {
      buttons:
        can("admin") && linkButton("New environment", url(["environments", "new"]), "primary"),
    }),
    can("operator") && filters(tenantFilter()),
    table(
      page.environments,
      {
        Name: (it) => environmentLink({ tenant: it.tenant, environment: it.name }),
        State: (it) => badge(word(it.state, "ENVIRONMENT_STATE")),
        Provider: (it) => it.spec.provider,
        "Starts from": (it) => (it.spec.template_id ? "a template" : code(it.spec.image)),
        "#Warm pool": (it) => it.spec.warm_pool_size || "",
        "#Quota": (it) => it.spec.max_sandboxes || "",
        "Price an hour": (it) => prices(it.spec),
      },
      {
        key: (it) => `${it.tenant}/${it.name}`,
        ifEmpty:
          "There is none yet. An environment is the recipe that leases are made from, and an admin creates it.",
      },
    ),
    pager(page),
  ];
}
