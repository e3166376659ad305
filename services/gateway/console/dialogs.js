// Forms that change something, and saying how that went.

import { h, update } from "./dom.js";
import { valuesOf } from "./fields.js";
import { sentence } from "./format.js";
import { refresh } from "./page.js";
import { actions, button, notice } from "./widgets.js";

const TOAST_MS = 8000;
let toastTimer;

export function toast(...content) {
  const place = document.getElementById("toast");
  update(place, h("p", content));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => update(place), TOAST_MS);
}

const explain = (error) =>
  sentence(error.message) +
  (error.isOutage ? " It may or may not have been done: look before you try again." : "");

/** A form that runs `submit` one at a time. If that fails, it says why, and keeps what was typed. */
export function form(content, { action, tone = "primary", cancel, submit }) {
  const failure = h("div", { role: "alert" });
  const send = h(`button.${tone}`, { type: "submit" }, action);
  const onsubmit = async (event) => {
    event.preventDefault();
    if (send.ariaBusy) return;
    send.ariaBusy = "true";
    update(failure);
    try {
      await submit();
    } catch (error) {
      update(failure, notice("bad", explain(error)));
    }
    send.ariaBusy = null;
  };
  return h("form", { onsubmit, "data-still": true }, content, failure, actions(cancel, send));
}

function open(title, draw) {
  const dialog = h(
    "dialog",
    { "aria-label": title, onclose: () => dialog.remove() },
    h("h2", title),
  );
  dialog.append(draw(() => dialog.close()));
  document.body.append(dialog);
  dialog.showModal();
}

/** Asks for `fields`, or only for consent, and passes their values to `run`. That returns what to say. */
export function ask(title, { text, fields = [], action, tone, run }) {
  const shown = fields.filter(Boolean);
  open(title, (close) =>
    form([text && h("p", text), shown.map((it) => it.element)], {
      action,
      tone,
      cancel: button("Cancel", close),
      async submit() {
        const outcome = await run(valuesOf(shown));
        close();
        if (outcome) toast(outcome);
        refresh();
      },
    }),
  );
}

export const tell = (title, ...content) =>
  open(title, (close) => h("div", content, actions(button("Close", close))));

/** A button for what needs no consent. `run` returns what to say. */
export const act = (text, run) =>
  button(text, async () => {
    toast("Working…");
    toast(await run().catch(explain));
    refresh();
  });
