// What listens in a lease's sandbox, and its previews.

import { call, read } from "../api.js";
import { act, tell } from "../dialogs.js";
import { h } from "../dom.js";
import { code, section, table, when } from "../widgets.js";

async function preview(lease_id, port) {
  const { url } = await call("PortService/CreatePreview", { lease_id, port });
  tell(
    `A preview of port ${port}`,
    h(
      "p",
      "Whoever has this address can use the port, until it is revoked or the lease ends. It is not shown again.",
    ),
    h("p", h("a", { href: url, target: "_blank", rel: "noopener noreferrer" }, url)),
  );
  return "The preview is made.";
}

export async function ports({ id: lease_id }) {
  const [{ ports }, { previews }] = await Promise.all([
    read("PortService/ListPorts", { lease_id }),
    read("PortService/ListPreviews", { lease_id }),
  ]);
  const revoke = (it) =>
    call("PortService/RevokePreviews", { lease_id, preview_id: it.id }).then(() => "Revoked.");
  return [
    section(
      "Listening",
      table(
        ports,
        {
          Port: (it) => it.port,
          Program: (it) => code(it.program),
          _Actions: (it) => act("Make a preview", () => preview(lease_id, it.port)),
        },
        {
          key: (it) => it.port,
          ifEmpty: "Nothing listens. A server shows here once it has started.",
        },
      ),
    ),
    previews.length > 0 &&
      section(
        "Previews",
        table(previews, {
          Port: (it) => it.port,
          Made: (it) => when(it.create_time),
          _Actions: (it) => act("Revoke", () => revoke(it)),
        }),
      ),
  ];
}
