// The menu, with who is signed in and the choice of theme.

import { signOut } from "./api.js";
import { act } from "./dialogs.js";
import { h } from "./dom.js";
import { word } from "./format.js";
import { ROOT, can, go, session, url } from "./page.js";
import { ROUTES } from "./routes.js";

const THEMES = { system: "System theme", light: "Light theme", dark: "Dark theme" };
const root = document.documentElement;
root.dataset.theme = localStorage.getItem("theme") ?? "system";

function themeChooser() {
  const onchange = ({ target }) =>
    localStorage.setItem("theme", (root.dataset.theme = target.value));
  const option = ([value, text]) =>
    h("option", { value, selected: value === root.dataset.theme }, text);
  return h("select", { "aria-label": "Theme", onchange }, Object.entries(THEMES).map(option));
}

export const whoIsSignedIn = () =>
  word(session.role, "ROLE") + (session.tenant && ` of ${session.tenant}`);

async function leave() {
  await signOut();
  go(url([]));
  return "Signed out.";
}

export function menu() {
  const current = location.pathname.split("/")[2] || (can("admin") ? "" : "leases");
  const entry = ([path, role, , name]) =>
    name &&
    can(role) &&
    h("a", { href: url([path]), "aria-current": path === current && "page" }, name);
  const icon = h("img", { src: `${ROOT}/assets/icon.svg`, alt: "" });
  const who = session.role && h("span.muted", { title: `key:${session.key_id}` }, whoIsSignedIn());
  return [
    h("a.brand", { href: url([]) }, icon, "Leasehold"),
    h("nav", { "aria-label": "Main" }, ROUTES.map(entry)),
    h("div.account", who, themeChooser(), session.role && act("Sign out", leave)),
  ];
}
