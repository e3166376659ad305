// A lease's commands, and the output of one.

import { h } from "../dom.js";
import { bytes, roughly } from "../format.js";
import { describeResult } from "../output.js";
import { here, param } from "../page.js";
import { badge, code, link, section, table, when } from "../widgets.js";

const MAX_ROWS = 200;

function state({ state, result }) {
  if (state !== "EXEC_STATE_FINISHED")
    return badge(state === "EXEC_STATE_RUNNING" ? "running" : "lost");
  return badge(describeResult(result), result.exit_code === 0 ? "plain" : "bad");
}

export async function commands(read, lease) {
  const execs = (await read("ExecService/ListExecs", { lease_id: lease.id })).execs.reverse();
  const chosen = execs.find((it) => it.id === param("command")) ?? execs[0];
  const output = ({ id, start_time, stdout_size, stderr_size }) =>
    h("command-output", {
      "data-key": `${id} ${start_time}`,
      lease: lease.id,
      command: id,
      stdout: stdout_size,
      stderr: stderr_size,
    });
  return [
    chosen && section("Output", output(chosen), code(chosen.id)),
    section(
      "Detached commands",
      table(
        execs.slice(0, MAX_ROWS),
        {
          Command: (it) => link(here({ command: it.id }), it.id),
          Program: (it) => code(it.program),
          State: state,
          Started: (it) => when(it.start_time),
          "#Took": (it) => it.result?.duration && roughly(parseFloat(it.result.duration)),
          "#Output": (it) => bytes(it.stdout_size + it.stderr_size),
        },
        {
          ifEmpty: [
            "There is none. Output shows here for commands that the SDKs start, and for ",
            code("leasehold exec --detach"),
            "; that of others goes only to their caller.",
          ],
        },
      ),
    ),
  ];
}

/** From the event log, so it has attached commands too, and outlasts the lease. */
export async function commandHistory(read, lease) {
  const filter = { lease_id: lease.id, types: ["command_started", "command_ended"] };
  const { events } = await read("EventService/ListEvents", { filter, page_size: 100 });
  const split = ({ reason }) => reason.split(/: (.*)/s);
  const ends = new Map(
    events.filter((it) => it.type === "command_ended").map((it) => split(it).slice(0, 2)),
  );
  return section(
    "Latest on record",
    table(
      events.filter((it) => it.type === "command_started"),
      {
        Program: (it) => code(it.subject),
        Started: (it) => when(it.create_time),
        Secrets: (it) => split(it)[1].replace(/^with (no secrets|the secrets )/, ""),
        End: (it) => ends.get(split(it)[0]),
      },
      { key: (it) => it.cursor, ifEmpty: "No command has run in this lease." },
    ),
  );
}
