// What a view knows beyond its path: who is signed in, the query, and how to go elsewhere.

import { Failure } from "./api.js";

export const ROOT = "/console";
const ROLES = ["ROLE_CALLER", "ROLE_ADMIN", "ROLE_OPERATOR"];

/** As GetSession gives it. It is empty until then. */
export const session = {};

/** Whether the key has at least this role. The core decides; this only hides what it would refuse. */
export const can = (role) =>
  ROLES.indexOf(session.role) >= ROLES.indexOf(`ROLE_${role.toUpperCase()}`);

export const param = (name) => new URLSearchParams(location.search).get(name) ?? "";

/** `url(["leases", id], { tab })`. Empty parameters are left out. */
export function url(parts, params = {}) {
  const query = new URLSearchParams(Object.entries(params).filter(([, value]) => value)).toString();
  return `${ROOT}/${parts.map(encodeURIComponent).join("/")}${query && "?"}${query}`;
}

/** This view with other parameters, from its first page. */
export function here(params) {
  const parts = location.pathname
    .slice(ROOT.length + 1)
    .split("/")
    .map(decodeURIComponent);
  return url(parts, {
    ...Object.fromEntries(new URLSearchParams(location.search)),
    page: "",
    ...params,
  });
}

export const address = () => location.pathname + location.search;

export function go(href, { isByFilter = false } = {}) {
  history.pushState(null, "", href);
  dispatchEvent(new CustomEvent("navigated", { detail: { isByFilter } }));
}

/** Draws the view again now. */
export const refresh = () => dispatchEvent(new Event("changed"));

/** For a part of a view that may fail alone: its value and its failure, of which one is null. */
export const attempt = (promise) =>
  promise.then(
    (value) => [value, null],
    (error) =>
      error instanceof Failure && !error.isSignedOut && !error.isOutage
        ? [null, error]
        : Promise.reject(error),
  );
