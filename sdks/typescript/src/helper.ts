// Starts and calls `leasehold helper`, which holds the leases, retries calls and merges workspaces.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { connect, type Socket } from "node:net";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";

import { durationFromMs } from "@bufbuild/protobuf/wkt";
import { Code, ConnectError, type Interceptor, type Transport } from "@connectrpc/connect";
import { createGrpcTransport, Http2SessionManager } from "@connectrpc/connect-node";
import { context, propagation } from "@opentelemetry/api";

import * as errors from "./errors.js";
import { ErrorInfoSchema } from "./gen/google/rpc/error_details_pb.js";

export const BINARY = fileURLToPath(
  new URL(`../bin/leasehold-${process.platform}-${process.arch}`, import.meta.url),
);

const CLASSES: [typeof errors.LeaseholdError, string[]][] = [
  [errors.InvalidArgumentError, ["INVALID_ARGUMENT", "INVALID_CONFIG"]],
  [errors.AccessDeniedError, ["UNAUTHENTICATED", "PERMISSION_DENIED"]],
  [errors.NotFoundError, ["NOT_FOUND"]],
  [errors.AlreadyExistsError, ["ALREADY_EXISTS", "REQUEST_ID_REUSED"]],
  [errors.LeaseEndedError, ["LEASE_ENDED", "SANDBOX_UNRECOVERABLE"]],
  [errors.QuotaExceededError, ["QUOTA_EXCEEDED", "BUDGET_EXCEEDED", "PROVIDER_QUOTA"]],
  [errors.ReuseKeyBusyError, ["REUSE_KEY_BUSY"]],
  [errors.UnsupportedError, ["CAPABILITY_UNSUPPORTED", "SYNC_UNSUPPORTED"]],
  [
    errors.UnavailableError,
    ["UNAVAILABLE", "DATABASE_UNAVAILABLE", "SHUTTING_DOWN", "OVERLOADED", "CONFLICT"],
  ],
  [errors.UnavailableError, ["AGENT_FAILED", "WORKER_NOT_READY", "PROVIDER_UNAVAILABLE"]],
  [errors.TimedOutError, ["DEADLINE_EXCEEDED", "PROVIDER_TIMEOUT"]],
  [errors.PortClosedError, ["PORT_CLOSED"]],
  [errors.CommandLostError, ["EXEC_LOST"]],
  [errors.WorkNotPulledError, ["WORK_NOT_PULLED"]],
  [errors.FileError, Object.keys(errors.FileError.codes)],
];

export interface Cancellable {
  /** Cancels the call, which then throws the signal's reason. */
  signal?: AbortSignal;
}

/** It ends with this process, and first releases its leases. */
export class Helper {
  readonly transport: Transport;
  /** Gives its tenant. */
  readonly ready: Promise<string>;
  readonly #child;
  readonly #exited: Promise<unknown>;
  readonly #sessions: Http2SessionManager;
  #socket = "";

  constructor(flags: string[], variables: Record<string, string>) {
    this.#child = spawn(BINARY, ["helper", ...flags], {
      env: { ...process.env, ...variables },
      stdio: ["pipe", "pipe", "inherit"],
      // Ctrl-C is for the program, which may go on to use its sandboxes.
      detached: true,
    });
    this.#exited = once(this.#child, "exit").catch((error: unknown) => error);
    this.#child.stdin.on("error", () => {});
    this.ready = this.#greeting();
    // The first call reports it.
    this.ready.catch(() => {});

    const prepare: Interceptor = (next) => async (request) => {
      propagation.inject(context.active(), request.header, {
        set: (headers: Headers, name, value) => headers.set(name, value),
      });
      await this.ready;
      return next(request);
    };
    const baseUrl = "http://localhost";
    this.#sessions = new Http2SessionManager(
      baseUrl,
      {},
      { createConnection: () => connect(this.#socket), maxSessionMemory: 4096 },
    );
    this.transport = createGrpcTransport({
      baseUrl,
      sessionManager: this.#sessions,
      interceptors: [prepare],
    });
  }

  async #greeting(): Promise<string> {
    const lines = createInterface({ input: this.#child.stdout })[Symbol.asyncIterator]();
    const line = (await lines.next()).value as string | undefined;
    this.#child.stdout.destroy();
    if (!line) throw newError(`${BINARY} has not started: ${String(await this.#exited)}`);
    const { socket, tenant, error, reason } = JSON.parse(line) as Record<
      "socket" | "tenant" | "error" | "reason",
      string
    >;
    if (error) throw newError(error, reason);
    // A program that has nothing else to do may end.
    this.#child.unref();
    (this.#child.stdin as Socket).unref();
    this.#socket = socket;
    return tenant;
  }

  async close(): Promise<void> {
    await this.ready.catch(() => {});
    this.#sessions.abort();
    this.#child.ref();
    this.#child.stdin.end();
    await this.#exited;
  }
}

function translate(failure: unknown, signal?: AbortSignal): unknown {
  if (signal?.aborted) return signal.reason;
  if (!(failure instanceof ConnectError)) return failure;
  if (failure.cause instanceof errors.LeaseholdError) return failure.cause;
  const [info] = failure.findDetails(ErrorInfoSchema);
  if (
    !info &&
    [Code.Canceled, Code.Internal, Code.Unavailable, Code.Aborted].includes(failure.code)
  ) {
    return newError(
      `the client is closed, or its helper has died; make a new one (${failure.rawMessage})`,
    );
  }
  const code = Code[failure.code].replace(/\B[A-Z]/g, "_$&").toUpperCase();
  const { reason, metadata } = info ?? { reason: code };
  // Later lines may be commands to paste.
  return newError(failure.rawMessage.replace(/$/m, ` [${reason}]`), reason, metadata);
}

function newError(message: string, reason = "UNAVAILABLE", metadata?: Record<string, string>) {
  const Class =
    CLASSES.find(([, reasons]) => reasons.includes(reason))?.[0] ?? errors.LeaseholdError;
  return new Class(message, reason, metadata);
}

export async function call<Request, Response>(
  method: (request: Request, options: Cancellable) => Promise<Response>,
  request: NoInfer<Request>,
  { signal }: Cancellable = {},
): Promise<Response> {
  try {
    return await method(request, { signal });
  } catch (failure) {
    throw translate(failure, signal);
  }
}

/** A call's responses. Leaving a loop over them cancels it. */
export function stream<Request, Response>(
  method: (request: Request, options: Cancellable) => AsyncIterable<Response>,
  request: NoInfer<Request>,
  { signal }: Cancellable = {},
): AsyncGenerator<Response, void> & { cancel(): void } {
  const own = new AbortController();
  async function* responses() {
    try {
      yield* method(request, {
        signal: signal ? AbortSignal.any([signal, own.signal]) : own.signal,
      });
    } catch (failure) {
      if (!own.signal.aborted) throw translate(failure, signal);
    } finally {
      own.abort();
    }
  }
  return Object.assign(responses(), { cancel: () => own.abort() });
}

export const duration = (ms?: number) => (ms === undefined ? undefined : durationFromMs(ms));
export const bytes = (data: string | Uint8Array = "") =>
  typeof data === "string" ? Buffer.from(data) : data;
