// Secrets. No call reads a value back.

import { call, read } from "../api.js";
import { act, ask } from "../dialogs.js";
import { Field } from "../fields.js";
import { can, param } from "../page.js";
import {
  actions,
  button,
  code,
  filters,
  heading,
  pager,
  paging,
  table,
  tenantFilter,
  when,
} from "../widgets.js";

const keyOf = ({ tenant, name }) => ({ tenant, name });

function set(old) {
  const which = [
    new Field("name", "Name", {
      required: true,
      hint: "A secret that has this name gets a new value.",
    }),
    can("operator") &&
      new Field("tenant", "Tenant", { value: param("tenant"), example: "default" }),
  ];
  ask(old ? `A new value for ${old.name}` : "New secret", {
    fields: [
      ...(old ? [] : which),
      new Field("value", "Value", {
        kind: "secret",
        required: true,
        hint: "It is stored exactly as typed, and never shown again.",
      }),
    ],
    action: "Store",
    run: async (values) =>
      `Stored version ${(await call("SecretService/SetSecret", { ...(old && keyOf(old)), ...values })).secret.version}.`,
  });
}

const remove = (secret) =>
  ask("Delete the secret", {
    text: ["Every version of ", code(secret.name), " is deleted for good."],
    action: "Delete",
    tone: "danger",
    run: () => call("SecretService/DeleteSecret", keyOf(secret)).then(() => "Deleted."),
  });

function toggle(secret) {
  const closed_to_callers = !secret.closed_to_callers;
  const change = () => call("SecretService/UpdateSecret", { ...keyOf(secret), closed_to_callers });
  return act(closed_to_callers ? "Close" : "Open", () =>
    change().then(() => `Callers can ${closed_to_callers ? "no longer" : "now"} name it.`),
  );
}

export async function secrets() {
  const page = await read("SecretService/ListSecrets", { tenant: param("tenant"), ...paging(100) });
  const access = (it) =>
    it.provider_credential
      ? "closed: a provider's credential"
      : it.closed_to_callers
        ? "closed"
        : "open";
  return [
    heading("Secrets", { buttons: button("New secret", () => set(), "primary") }),
    can("operator") && filters(tenantFilter()),
    table(
      page.secrets,
      {
        Name: (it) => code(it.name),
        Tenant: can("operator") && ((it) => it.tenant),
        "#Version": (it) => it.version,
        Set: (it) => when(it.update_time),
        "To callers": access,
        _Actions: (it) =>
          actions(
            button("New value", () => set(it)),
            !it.provider_credential && toggle(it),
            button("Delete", () => remove(it), "danger"),
          ),
      },
      {
        key: (it) => `${it.tenant}/${it.name}`,
        ifEmpty:
          "There is none yet. Store one, and an environment can give it to commands or to its provider.",
      },
    ),
    pager(page),
  ];
}
