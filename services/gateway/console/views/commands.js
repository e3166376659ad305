// A lease's commands, and the output of one.

import { read } from "../api.js";
import { h } from "../dom.js";
import { bytes, roughly } from "../format.js";
import { describeResult } from "../output.js";
import { here, param } from "../page.js";
import { badge, code, empty, link, linkButton, muted, section, table, when } from "../widgets.js";

const MAX_ROWS = 200;
/** No command has this id. */
const LATEST = "*";

function state({ state, result }) {
  if (state !== "EXEC_STATE_FINISHED")
    return badge(state === "EXEC_STATE_RUNNING" ? "running" : "lost");
  return badge(describeResult(result), result.exit_code === 0 ? "plain" : "bad");
}

export async function commands(lease) {
  const execs = (await read("ExecService/ListExecs", { lease_id: lease.id })).execs.reverse();
  // So that the next command does not take the place of one that is being read.
  if (!param("command") && execs[0] && location.pathname.endsWith(`${lease.id}/commands`)) {
    history.replaceState(null, "", here({ command: execs[0].id }));
  }
  const isFollowing = param("command") === LATEST;
  const chosen = isFollowing ? execs[0] : execs.find((it) => it.id === param("command"));
  const follow = !isFollowing && linkButton("Follow the latest", here({ command: LATEST }));
  const output = ({ id, start_time, stdout_size, stderr_size }) =>
    h("command-output", {
      "data-key": `${id} ${start_time}`,
      lease: lease.id,
      command: id,
      stdout: stdout_size,
      stderr: stderr_size,
    });
  return [
    (chosen || execs.length > 0) &&
      section(
        "Output",
        chosen ? output(chosen) : empty("That command has been removed. Choose another below."),
        code(chosen?.id),
        follow,
      ),
    chosen?.state === "EXEC_STATE_RUNNING" &&
      h("p.muted", "To stop it: ", code(`leasehold signal ${lease.id} ${chosen.id}`)),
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
export async function commandHistory(lease) {
  const filter = { lease_id: lease.id, types: ["command_started", "command_ended"] };
  const { events } = await read("EventService/ListEvents", { filter, page_size: 100 });
  const split = ({ reason }) => reason.split(/: (.*)/s);
  const ends = new Map(
    events.filter((it) => it.type === "command_ended").map((it) => split(it).slice(0, 2)),
  );
  return section(
    "All commands, from the event log",
    table(
      events.filter((it) => it.type === "command_started"),
      {
        Command: (it) => split(it)[0],
        Program: (it) => code(it.subject),
        Started: (it) => when(it.create_time),
        Secrets: (it) => split(it)[1].replace(/^with (no secrets|the secrets )/, ""),
        End: (it) => ends.get(split(it)[0]) ?? muted("none on record"),
      },
      { key: (it) => it.cursor, ifEmpty: "No command has run in this lease." },
    ),
  );
}
