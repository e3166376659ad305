// The console's frame: signing in, choosing a view by the URL, and drawing it again while it is visible.
//
// A view is an async function of `read` and the parts of its path, and returns its nodes.

import { Failure, read, signIn, signOut } from "./api.js";
import { act } from "./dialogs.js";
import { h, nodes, update } from "./dom.js";
import { sentence, word } from "./format.js";
import { ROOT, can, go, param, session, url } from "./page.js";
import { cleanup, cleanups } from "./views/cleanup.js";
import { deletion } from "./views/deletion.js";
import { environmentForm } from "./views/environment-form.js";
import { environment } from "./views/environment.js";
import { environments } from "./views/environments.js";
import { events } from "./views/events.js";
import { keys } from "./views/keys.js";
import { lease } from "./views/lease.js";
import { leases } from "./views/leases.js";
import { overview } from "./views/overview.js";
import { secrets } from "./views/secrets.js";
import { usage } from "./views/usage.js";
import { button, code, empty, heading, link, notice, problem } from "./widgets.js";

const REFRESH_MS = 2000;
const LOADING_MS = 200;
const THEMES = ["system", "light", "dark"];

/** Each path, the least role that may see it, its view, and its name in the menu. */
const ROUTES = [
  ["", "admin", overview, "Overview"],
  ["leases", "caller", leases, "Leases"],
  ["leases/*", "caller", lease],
  ["leases/*/*", "caller", lease],
  ["cleanup", "admin", cleanups, "Cleanup"],
  ["cleanup/*", "admin", cleanup],
  ["environments", "caller", environments, "Environments"],
  ["environments/new", "admin", environmentForm],
  ["environments/*/*", "caller", environment],
  ["environments/*/*/edit", "admin", environmentForm],
  ["environments/*/*/delete", "admin", deletion],
  ["usage", "admin", usage, "Usage"],
  ["events", "admin", events, "Events"],
  ["secrets", "admin", secrets, "Secrets"],
  ["keys", "operator", keys, "Keys"],
];

const [menu, trouble, main] = ["menu", "trouble", "main"].map((it) => document.getElementById(it));
/** The token of a link, until it has been used. */
let linkToken;
let linkFailure;
/** Counts draws, so that a slow one cannot cover a later one. */
let turn = 0;
let timer;
/** What is drawn now. */
let shown = {};

function route() {
  const path = location.pathname.slice(ROOT.length + 1).replace(/\/$/, "");
  for (const [pattern, role, view] of ROUTES) {
    const match = path.match(`^${pattern.replaceAll("*", "([^/]+)")}$`);
    if (!match) continue;
    if (can(role)) return { view, parts: match.slice(1).map(decodeURIComponent) };
    if (path === "") return { view: leases, parts: [] };
    return {
      view: () => [
        heading("Not for this key"),
        empty(`This page needs the role ${role}. Sign in with such a key.`),
      ],
      parts: [],
    };
  }
  return {
    view: () => [
      heading("No such page"),
      empty("Check the address, or ", link(url([]), "start over"), "."),
    ],
    parts: [],
  };
}

function setTheme(theme) {
  localStorage.setItem("theme", theme);
  document.documentElement.dataset.theme = theme;
}

function drawMenu() {
  const current = location.pathname.split("/")[2] || (can("admin") ? "" : "leases");
  const entries = ROUTES.filter(([, role, , name]) => name && can(role));
  const theme = h(
    "select",
    { "aria-label": "Theme", onchange: (event) => setTheme(event.target.value) },
    THEMES.map((it) =>
      h(
        "option",
        { value: it, selected: it === document.documentElement.dataset.theme },
        `${sentence(it).slice(0, -1)} theme`,
      ),
    ),
  );
  update(
    menu,
    h(
      "a.brand",
      { href: url([]) },
      h("img", { src: `${ROOT}/assets/icon.svg`, alt: "" }),
      "Leasehold",
    ),
    h(
      "nav",
      { "aria-label": "Main" },
      entries.map(([path, , , name]) =>
        h("a", { href: url([path]), "aria-current": path === current && "page" }, name),
      ),
    ),
    h(
      "div.account",
      session.role &&
        h(
          "span.muted",
          { title: `key:${session.key_id}` },
          word(session.role, "ROLE"),
          session.tenant && ` of ${session.tenant}`,
        ),
      theme,
      session.role &&
        act("Sign out", () =>
          signOut()
            .then(() => draw())
            .then(() => "Signed out."),
        ),
    ),
  );
}

const signedOut = () => [
  heading("Sign in"),
  linkFailure && problem(linkFailure),
  empty(
    "Run ",
    code("leasehold console"),
    " in a terminal, and open the link that it prints. It signs in once, with the rights of the key that asked for it.",
  ),
];

/** The view's nodes. It throws only for an outage, which leaves what is shown in place. */
async function content(isFresh) {
  try {
    if (linkToken) {
      await signIn(linkToken).catch((error) =>
        error.isOutage ? Promise.reject(error) : (linkFailure = error),
      );
      linkToken = null;
    }
    // Each time, since another tab may have signed in with another key.
    Object.assign(session, await read("SessionService/GetSession", {}));
    linkFailure = null;
    const { view, parts } = route();
    return {
      children: await view((name, request) => read(name, request, isFresh), ...parts),
      isStill: view.isStill,
    };
  } catch (error) {
    if (error.isOutage) throw error;
    if (!(error instanceof Failure || error instanceof URIError)) console.error(error);
    if (!error.isSignedOut)
      return {
        children: [
          heading("This page cannot be shown"),
          problem(error),
          location.search
            ? button("Clear the filters", () => go(location.pathname))
            : link(url([]), "Start over"),
        ],
      };
    delete session.role;
    return { children: signedOut() };
  }
}

async function draw(isFresh = false) {
  clearTimeout(timer);
  const [mine, path, href] = [++turn, location.pathname, location.pathname + location.search];
  const loading =
    href !== shown.href && setTimeout(() => mine === turn && (main.ariaBusy = "true"), LOADING_MS);
  const outcome = await content(isFresh).catch((error) => ({ error }));
  clearTimeout(loading);
  if (mine !== turn) return;
  main.ariaBusy = null;
  drawMenu();
  const isOld = href === shown.href;
  update(
    trouble,
    outcome.error &&
      notice(
        "warn",
        `${sentence(outcome.error.message)} ${isOld ? "This page is out of date, and" : "This page"} comes back by itself. If it does not, run `,
        code("leasehold status"),
        ".",
      ),
  );
  if (outcome.children) show(outcome, path, href);
  else if (path !== shown.path) show({ children: [heading("Waiting for Leasehold")] }, null, null);
  if (!outcome.isStill) timer = setTimeout(() => document.hidden || draw(), REFRESH_MS);
}

function show({ children, isStill }, path, href) {
  if (path === shown.path && !isStill) {
    update(main, children);
    // After Back, the filters must show what the URL says.
    if (href !== shown.href) main.querySelector("form.filters")?.reset();
  } else {
    main.replaceChildren(...nodes(children));
    if (shown.path) main.focus({ preventScroll: true });
  }
  if (path !== shown.path || param("page") !== shown.page) scrollTo(0, 0);
  document.title = `${main.querySelector("h1")?.textContent} · Leasehold`;
  shown = { path, href, isStill, page: param("page") };
}

function takeLinkToken() {
  if (!location.hash.startsWith("#lhi-")) return;
  linkToken = location.hash.slice(1);
  history.replaceState(null, "", location.pathname + location.search);
}

document.addEventListener("click", (event) => {
  const href = event.target.closest("a")?.getAttribute("href");
  if (
    !href?.startsWith(`${ROOT}/`) ||
    event.ctrlKey ||
    event.metaKey ||
    event.shiftKey ||
    event.altKey
  )
    return;
  event.preventDefault();
  event.target.closest("dialog")?.close();
  go(href);
});
document.addEventListener("keydown", (event) => {
  const search = main.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.closest("input, textarea, select, dialog"))
    return;
  event.preventDefault();
  search.focus();
});
// A form is drawn once, so that what was typed stays.
document.addEventListener("visibilitychange", () => document.hidden || shown.isStill || draw());
addEventListener("changed", () => shown.isStill || draw(true));
addEventListener("navigated", () => draw(true));
addEventListener("popstate", () => {
  takeLinkToken();
  if (linkToken || location.pathname + location.search !== shown.href) draw();
});

setTheme(localStorage.getItem("theme") ?? THEMES[0]);
takeLinkToken();
draw();
