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

export function go(href) {
  history.pushState(null, "", href);
  dispatchEvent(new Event("navigated"));
}

/** Draws the view again, with what has just changed. */
export const refresh = () => dispatchEvent(new Event("changed"));

/** For a part of a view that may fail alone: `null` then has the failure beside it. */
export const attempt = (promise) =>
  promise.then(
    (value) => [value, null],
    (error) =>
      error instanceof Failure && !error.isSignedOut ? [null, error] : Promise.reject(error),
  );
