// Deleting an environment: its impact, consent to each blocker, and then each teardown.

import { call, read } from "../api.js";
import { h } from "../dom.js";
import { count, number, sentence, word } from "../format.js";
import { attempt, refresh, url } from "../page.js";
import {
  actions,
  badge,
  heading,
  idLink,
  link,
  linkButton,
  notice,
  section,
  stateOf,
  table,
} from "../widgets.js";
import { waitsFor } from "./cleanup.js";

const MAX_ROWS = 1000;
/** The request's field that consents to each kind of blocker, and the words for that. Others have none. */
const CONSENTS = {
  ACTIVE_LEASES: ["revoke_leases", (n) => `End ${count(n, "lease")}, and destroy what is in them`],
  REUSABLE_SANDBOXES: [
    "destroy_sandboxes",
    (n) => `Destroy ${count(n, "kept sandbox", "kept sandboxes")}`,
  ],
  PENDING_SANDBOX_CLEANUP: ["destroy_sandboxes", (n) => `Retry ${count(n, "pending cleanup")} now`],
  TEMPLATES: ["destroy_templates", (n) => `Destroy ${count(n, "template")}`],
};

/** The latest delete from this page, with all that its environment held when it began. */
let begun;

const consentTo = (blocker) => CONSENTS[blocker.kind.replace("BLOCKER_KIND_", "")];

async function contents(tenant, environment) {
  const request = { tenant, environment, page_size: MAX_ROWS };
  const [{ sandboxes }, { templates }, { cleanups }] = await Promise.all([
    read("SandboxService/ListSandboxes", request),
    read("TemplateService/ListTemplates", request),
    read("SandboxService/ListCleanups", request),
  ]);
  const owed = new Map(cleanups.map((it) => [it.resource_id, it]));
  const all = [
    ...sandboxes.map((it) => ({ ...it, what: "sandbox" })),
    ...templates.map((it) => ({ ...it, what: "template" })),
  ];
  return new Map(all.map((it) => [it.id, { ...it, owed: owed.get(it.id) }]));
}

export async function deletion(tenant, name) {
  const [[impact, failure], left] = await Promise.all([
    attempt(read("EnvironmentService/GetDeleteImpact", { tenant, name })),
    contents(tenant, name),
  ]);
  if (failure && failure.reason !== "NOT_FOUND") throw failure;
  // If it exists after it was deleted, it is a new one of the same name.
  if (begun?.path !== location.pathname || (begun.wasGone && impact)) begun = undefined;
  if (begun && !impact) begun.wasGone = true;
  const isLeaving = [...left.values()].some((it) => it.owed);
  return [
    heading(`Delete ${name}`),
    !impact &&
      notice(
        "good",
        h("h2", begun ? "It is deleted" : "There is no such environment"),
        link(url(["environments"]), "Back to the environments"),
      ),
    impact && begun?.isRunning && notice("warn", "Deleting… This goes on if you leave the page."),
    impact && begun?.failure && notice("bad", sentence(begun.failure.message)),
    impact && !begun?.isRunning && consentForm({ tenant, name }, impact),
    (begun?.contents.size > 0 || isLeaving) &&
      section("Teardowns", teardowns(new Map([...(begun?.contents ?? []), ...left]), left)),
  ];
}

/** How many of each kind of blocker there were when its box was ticked. */
const agreed = new Map();

async function remove(tenant, name, consent) {
  const { blockers } = await read("EnvironmentService/GetDeleteImpact", { tenant, name }, true);
  if (blockers.some((it) => !(it.count <= agreed.get(it.kind)))) {
    throw new Error("it holds more now than you agreed to, so nothing was touched; look again");
  }
  begun.contents = new Map([...begun.contents, ...(await contents(tenant, name))]);
  refresh();
  await call("EnvironmentService/DeleteEnvironment", { tenant, name, ...consent });
}

function consentForm({ tenant, name }, { blockers, warm_pool_sandboxes }) {
  const onsubmit = async (event) => {
    event.preventDefault();
    const consent = Object.fromEntries(
      [...new FormData(event.target).keys()].map((it) => [it, true]),
    );
    const mine = (begun = {
      path: location.pathname,
      isRunning: true,
      contents: begun?.contents ?? new Map(),
    });
    event.target.reset();
    mine.failure = await remove(tenant, name, consent).catch((error) => error);
    mine.isRunning = false;
    agreed.clear();
    refresh();
  };
  const row = (blocker) => {
    const [field, words] = consentTo(blocker) ?? [];
    const view = blocker.kind === "BLOCKER_KIND_ACTIVE_LEASES" ? "leases" : "cleanup";
    const ids = h(
      "p.ids",
      blocker.ids.slice(0, 12).map((id) => idLink(view, id)),
      blocker.count > 12 && ` and ${number(blocker.count - 12)} more`,
    );
    return h(
      "li",
      { "data-key": blocker.kind },
      field
        ? h(
            "label.check",
            h("input", {
              type: "checkbox",
              name: field,
              required: true,
              onchange: () => agreed.set(blocker.kind, blocker.count),
            }),
            words(blocker.count),
          )
        : [badge(word(blocker.kind, "BLOCKER_KIND"), "bad"), ` ${sentence(blocker.remedy)}`],
      ids,
    );
  };
  return h(
    "form",
    { onsubmit },
    h(
      "p",
      blockers.length > 0
        ? "Nothing is touched until you have agreed to each of these:"
        : "Nothing stands in the way.",
    ),
    blockers.length > 0 && h("ul.blockers", blockers.map(row)),
    warm_pool_sandboxes > 0 && h("p", `Its warm pool of ${number(warm_pool_sandboxes)} goes too.`),
    actions(
      linkButton("Cancel", url(["environments", tenant, name])),
      h(
        "button.danger",
        { type: "submit", disabled: !blockers.every(consentTo) },
        `Delete ${name}`,
      ),
    ),
  );
}

/** A full page of what is left says nothing of the rows that are not on it. */
const teardowns = (all, left) =>
  table(
    [...all.values()].filter((it) => left.size < MAX_ROWS || left.has(it.id)),
    {
      Id: (it) => idLink("cleanup", it.id),
      What: (it) => it.what,
      State: (it) => (left.has(it.id) ? stateOf(it.owed ?? it) : badge("gone")),
      "Waits for": (it) => left.has(it.id) && it.owed && waitsFor(it.owed),
    },
  );
