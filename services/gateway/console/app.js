// Draws the view that the URL names, and draws it again for as long as the page is visible.

import { Failure } from "./api.js";
import { nodes, update } from "./dom.js";
import { exactly, sentence } from "./format.js";
import { menu } from "./menu.js";
import { ROOT, address, go, param, url } from "./page.js";
import { currentView } from "./routes.js";
import { ensureSession, signedOut, takeLink } from "./sign-in.js";
import { button, code, heading, link, notice, problem } from "./widgets.js";

const REFRESH_MS = 2000;
const LOADING_MS = 200;

const [header, trouble, main] = ["menu", "trouble", "main"].map((it) =>
  document.getElementById(it),
);
/** Counts draws, so that a slow one cannot cover a later one. */
let turn = 0;
let timer;
/** What is drawn now. */
let shown = {};

/** `resetsFilters` is for a new address that did not come from them. */
async function draw({ resetsFilters = false } = {}) {
  clearTimeout(timer);
  const mine = ++turn;
  const loading =
    address() !== shown.address &&
    setTimeout(() => mine === turn && (main.ariaBusy = "true"), LOADING_MS);
  const [children, error] = await ensureSession()
    .then((isSignedIn) => (isSignedIn ? currentView() : signedOut()))
    .then(
      (it) => [it],
      (it) => [null, it],
    );
  clearTimeout(loading);
  if (mine !== turn) return;
  main.ariaBusy = null;
  main.classList.remove("stale");
  update(header, menu());
  update(trouble, error ? fail(error) : show(children, resetsFilters));
  if (error || !shown.isStill) timer = setTimeout(() => document.hidden || draw(), REFRESH_MS);
}

function show(children, resetsFilters) {
  const isSameView = location.pathname === shown.path;
  // A form is drawn once, so that what is typed in it stays.
  const isStill = nodes(children).some((it) => it.matches?.("form[data-still]"));
  if (isSameView && !isStill) {
    update(main, children);
    if (resetsFilters) main.querySelector("form.filters")?.reset();
  } else {
    main.replaceChildren(...nodes(children));
    if (shown.path) main.focus({ preventScroll: true });
  }
  if (!isSameView || param("page") !== shown.page) scrollTo(0, 0);
  document.title = `${main.querySelector("h1").textContent} · Leasehold`;
  shown = {
    path: location.pathname,
    address: address(),
    page: param("page"),
    isStill,
    time: Date.now(),
  };
}

/** What is shown stays through an outage, and through a typo in a filter. Returns what to say above it. */
function fail(error) {
  if (!(error instanceof Failure || error instanceof URIError)) console.error(error);
  const isSameView = location.pathname === shown.path;
  if (error.isOutage) {
    if (!isSameView) show(heading("Waiting for Leasehold"));
    // So that an old "Nothing is leaking" cannot pass for news.
    main.classList.add("stale");
    return notice(
      "warn",
      `${sentence(error.message)} What is shown is from ${exactly(shown.time)}, and comes back by itself. If it does not, run `,
      code("leasehold status"),
      ".",
    );
  }
  if (isSameView && error.reason === "INVALID_ARGUMENT" && main.querySelector("form.filters")) {
    main.ariaBusy = "true";
    return problem(error);
  }
  const remedy = location.search
    ? button("Clear the filters", () => go(location.pathname))
    : link(url([]), "Start over");
  show([heading("This page cannot be shown"), problem(error), remedy]);
}

document.addEventListener("click", (event) => {
  const href = event.target.closest("a")?.getAttribute("href");
  const isPlain = !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey);
  if (!isPlain || !href?.startsWith(`${ROOT}/`)) return;
  event.preventDefault();
  event.target.closest("dialog")?.close();
  go(href);
});
document.addEventListener("keydown", (event) => {
  const filter = main.querySelector("input[type=search]");
  const isTyping = event.target.closest("input, textarea, select, dialog");
  if (event.key !== "/" || !filter || isTyping) return;
  event.preventDefault();
  filter.focus();
});
document.addEventListener("visibilitychange", () => document.hidden || shown.isStill || draw());
addEventListener("changed", () => shown.isStill || draw());
addEventListener("navigated", ({ detail }) => draw({ resetsFilters: !detail.isByFilter }));
addEventListener("popstate", () => {
  if (takeLink() || address() !== shown.address) draw({ resetsFilters: true });
});

takeLink();
draw();
