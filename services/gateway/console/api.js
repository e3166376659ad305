// Calls to the public API, through the gateway. Messages have the fields of the protos.

const PROOF = "leasehold-proof";
/** A read that takes longer has lost its connection. */
const READ_TIMEOUT_MS = 45_000;
/** For this long after a change of its own, a page takes no shared answer. */
const FRESH_MS = 1500;

export class Failure extends Error {
  constructor({ status, reason = "", message }) {
    super(message);
    this.reason = reason;
    this.isSignedOut = status === 401;
    /** Leasehold is away for now, and the same call may work later. */
    this.isOutage = status === 429 || status >= 500;
  }
}

const unreachable = () => new Failure({ status: 503, message: "the gateway cannot be reached" });

async function post(path, request, { signal, isFresh } = {}) {
  const headers = { [PROOF]: localStorage.getItem(PROOF) ?? "" };
  if (isFresh) headers["cache-control"] = "no-cache";
  const options = { method: "POST", body: JSON.stringify(request), headers, signal };
  const response = await fetch(`/console/api/${path}`, options).catch(() =>
    Promise.reject(unreachable()),
  );
  if (response.ok) return response;
  const said = await response.json().catch(() => unreachable());
  throw new Failure({ reason: said.reason, message: said.message, status: response.status });
}

async function json(name, request, options) {
  return (await post(name, request, options)).json().catch(() => Promise.reject(unreachable()));
}

let lastChange = -Infinity;

/** A call that changes something. */
export const call = (name, request = {}) =>
  json(name, request).finally(() => (lastChange = Date.now()));

/** Unless `isFresh`, the answer may be one that another page got a moment ago. */
export const read = (name, request, isFresh = Date.now() - lastChange < FRESH_MS) =>
  json(name, request, { isFresh, signal: AbortSignal.timeout(READ_TIMEOUT_MS) });

/** The messages of a streaming call. Leaving the loop cancels it. */
export async function* stream(name, request, signal = AbortSignal.timeout(READ_TIMEOUT_MS)) {
  const response = await post(name, request, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let rest = ""; ;) {
      const { value, done } = await reader.read().catch(() => Promise.reject(unreachable()));
      if (done) return;
      const lines = (rest + value).split("\n");
      rest = lines.pop();
      for (const message of lines.map((line) => JSON.parse(line))) {
        if (message.error) throw new Failure(message.error);
        yield message;
      }
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

export const decode = (base64) => Uint8Array.from(atob(base64), (it) => it.charCodeAt(0));

export async function usageCsv(request) {
  return (await post("usage.csv", request)).blob();
}

export async function signIn(token) {
  localStorage.setItem(PROOF, (await call("sign-in", { token })).proof);
}

export async function signOut() {
  await call("sign-out");
  localStorage.removeItem(PROOF);
}

// Another tab has signed in or out. What was begun here must not be sent under another key.
addEventListener("storage", (event) => event.key === PROOF && location.reload());
