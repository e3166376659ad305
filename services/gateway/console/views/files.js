// A directory in a lease's sandbox, and the text of one file.

import { decode, read, stream } from "../api.js";
import { h } from "../dom.js";
import { bytes } from "../format.js";
import { attempt, here, param } from "../page.js";
import { empty, filters, link, muted, notice, problem, table, when } from "../widgets.js";

const MAX_ENTRIES = 1000;
const MAX_BYTES = 128 << 10;

const join = (dir, name) => `${dir.replace(/\/$/, "")}/${name}`;

export async function files(lease) {
  const dir = param("path").startsWith("/") ? param("path") : join(lease.work_dir, param("path"));
  const names = dir.split("/").filter(Boolean);
  const crumb = (name, index) => [
    link(here({ path: `/${names.slice(0, index + 1).join("/")}`, file: "" }), h("bdi", name)),
    "/",
  ];
  const [found, failure] = await attempt(
    param("file") ? content(lease, join(dir, param("file"))) : listing(lease, dir),
  );
  return [
    h(
      "nav.crumbs",
      { "aria-label": "Path" },
      link(here({ path: "/", file: "" }), "/"),
      names.map(crumb),
      param("file") && h("bdi", param("file")),
    ),
    !param("file") && filters(["path", "Go to", "a directory"]),
    found ?? problem(failure),
  ];
}

async function listing(lease, dir) {
  const entries = [];
  for await (const { files } of stream("FileService/ListFiles", {
    lease_id: lease.id,
    path: dir,
  })) {
    entries.push(...files.slice(0, MAX_ENTRIES + 1 - entries.length));
    if (entries.length > MAX_ENTRIES) break;
  }
  const isDirectory = (it) => it.kind === "FILE_KIND_DIRECTORY";
  entries.sort((a, b) => isDirectory(b) - isDirectory(a) || a.path.localeCompare(b.path));
  const name = (it) => {
    if (isDirectory(it))
      return link(here({ path: join(dir, it.path), file: "" }), h("bdi", it.path), "/");
    if (it.kind === "FILE_KIND_FILE")
      return link(here({ path: dir, file: it.path }), h("bdi", it.path));
    if (!it.target) return h("bdi", it.path);
    return [link(here({ path: dir, file: it.path }), h("bdi", it.path)), muted(` → ${it.target}`)];
  };
  return [
    entries.length > MAX_ENTRIES &&
      notice("warn", "These are only 1,000 of its entries. `leasehold exec` can list them all."),
    table(
      entries.slice(0, MAX_ENTRIES),
      {
        Name: name,
        "#Size": (it) => it.kind === "FILE_KIND_FILE" && bytes(it.size),
        "#Mode": (it) => it.mode.toString(8),
        Changed: (it) => when(it.modify_time),
      },
      { key: (it) => it.path, ifEmpty: "This directory is empty." },
    ),
  ];
}

async function content(lease, path) {
  const [file, failure] = await attempt(
    read("FileService/ReadFile", { lease_id: lease.id, path, length: MAX_BYTES }),
  );
  // As for a symlink to one.
  if (failure) return failure.reason === "IS_A_DIRECTORY" ? listing(lease, path) : problem(failure);
  const start = decode(file.content);
  if (start.length === 0) return empty("This file is empty.");
  if (start.includes(0))
    return empty(`These ${bytes(file.size)} are not text. \`leasehold cp\` copies a file out.`);
  return [
    h("pre", { tabindex: 0 }, new TextDecoder().decode(start)),
    file.size > start.length &&
      h(
        "p.muted",
        `These are the first ${bytes(start.length)} of ${bytes(file.size)}. \`leasehold cp\` copies it all.`,
      ),
  ];
}
