// API keys.

import { call, read } from "../api.js";
import { ask, tell } from "../dialogs.js";
import { h } from "../dom.js";
import { Field } from "../fields.js";
import { shortId, word } from "../format.js";
import { param, session } from "../page.js";
import {
  badge,
  button,
  filters,
  heading,
  muted,
  pager,
  paging,
  table,
  tenantFilter,
  when,
} from "../widgets.js";

const ROLES = [
  ["ROLE_CALLER", "caller: one tenant's leases, commands and files"],
  ["ROLE_ADMIN", "admin: also its environments, secrets and cleanup"],
  ["ROLE_OPERATOR", "operator: every tenant, providers and keys"],
];

const create = () =>
  ask("New key", {
    fields: [
      new Field("role", "Role", { kind: "choice", choices: ROLES }),
      new Field("tenant", "Tenant", {
        example: "default",
        hint: "Leave it empty for an operator.",
      }),
      new Field("description", "What it is for"),
    ],
    action: "Create",
    async run(request) {
      const { token } = await call("KeyService/CreateKey", request);
      tell(
        "The new key",
        h("p", "Copy it now. It is never shown again."),
        h("pre.token", { tabindex: 0 }, token),
      );
    },
  });

const revoke = (key) =>
  ask(`Revoke ${key.description || shortId(key.id)}`, {
    text: `It is the ${word(key.role, "ROLE")} key ${key.id}${key.tenant && ` of ${key.tenant}`}. Its calls, previews and sessions end within seconds. This cannot be undone.${key.id === session.key_id ? " You are signed in with it." : ""}`,
    action: "Revoke",
    tone: "danger",
    run: () => call("KeyService/RevokeKey", { key_id: key.id }).then(() => "Revoked."),
  });

export async function keys() {
  const page = await read("KeyService/ListKeys", { tenant: param("tenant"), ...paging(100) });
  return [
    heading("Keys", { buttons: button("New key", create, "primary") }),
    filters(tenantFilter()),
    table(
      page.keys,
      {
        Key: (it) => [
          h("code", { title: it.id }, shortId(it.id)),
          it.id === session.key_id && muted(" yours"),
        ],
        Role: (it) => word(it.role, "ROLE"),
        Tenant: (it) => it.tenant || muted("all"),
        Description: (it) => it.description,
        Created: (it) => when(it.create_time),
        _Actions: (it) =>
          it.revoke_time ? badge("revoked") : button("Revoke", () => revoke(it), "danger"),
      },
      { ifEmpty: "This tenant has no key yet. Make one for each program that calls." },
    ),
    pager(page),
  ];
}
