// Signing in by a link.

import { read, signIn } from "./api.js";
import { ask } from "./dialogs.js";
import { whoIsSignedIn } from "./menu.js";
import { session } from "./page.js";
import { code, empty, heading, notice } from "./widgets.js";

/** The token of a link, until it has been used. */
let token;
let failure;

/** Moves a link's token out of the address bar and the history. Says whether there was one. */
export function takeLink() {
  if (!location.hash.startsWith("#lhi-")) return false;
  token = location.hash.slice(1);
  history.replaceState(null, "", location.pathname + location.search);
  return true;
}

/** Fills in `session`, by the link if there is none yet. Says whether there is one. */
export async function ensureSession() {
  const found = await read("SessionService/GetSession", {}).catch((error) =>
    error.isSignedOut ? { role: null } : Promise.reject(error),
  );
  Object.assign(session, found);
  if (token && session.role) {
    offerToSwitch(token);
  } else if (token) {
    failure = await signIn(token).catch((error) =>
      error.isOutage ? Promise.reject(error) : error,
    );
    token = null;
    return ensureSession();
  }
  token = null;
  return Boolean(session.role);
}

/** Any site can open a link of its owner's, and would then get the secrets that are stored afterwards. */
const offerToSwitch = (token) =>
  ask("Sign in with this link?", {
    text: `You are signed in as ${whoIsSignedIn()}. Go on only if you have asked for this link yourself.`,
    action: "Sign in",
    run: () => signIn(token).then(() => location.reload()),
  });

export const signedOut = () => [
  heading("Sign in"),
  failure && notice("bad", "That link is used up, too old, or cut short."),
  empty(
    "Run ",
    code("leasehold console"),
    " in a terminal, and open the link that it prints. It signs in once, with the rights of the key that asked for it.",
  ),
];
