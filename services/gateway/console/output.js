// <command-output lease command stdout stderr>: follows a detached command from the end of its output.
// The last two are the sizes of its streams, which the page keeps up to date.

import { decode, stream } from "./api.js";
import { h, update } from "./dom.js";
import { bytes, sentence } from "./format.js";
import { Transcript } from "./transcript.js";

const STREAMS = ["stdout", "stderr"];
const TAIL_BYTES = 128 << 10;
const DRAW_MS = 250;
const RETRY_MS = 2000;
const PASSING = ["WORKER_NOT_READY", "PROVIDER_UNAVAILABLE", "AGENT_FAILED"];

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export function describeResult(result) {
  if (result.timed_out) return "timed out";
  if (result.out_of_memory) return "out of memory";
  return result.signal ? `signal ${result.signal}` : `exit ${result.exit_code}`;
}

class CommandOutput extends HTMLElement {
  #transcript = new Transcript();
  #offsets = { stdout: 0, stderr: 0 };
  #decoders = { stdout: new TextDecoder(), stderr: new TextDecoder() };
  #log = h("pre", { tabindex: 0, role: "log", "aria-label": "Output", "aria-live": "off" });
  #status = h("p.muted", { role: "status" });
  #following;
  #hasEnded = false;
  /** The next draw, and how much has been read for it. */
  #drawing;
  #undrawn = 0;

  connectedCallback() {
    if (!this.firstChild && STREAMS.every((it) => this.#behind(it) > 0)) {
      this.#transcript.add(
        "gap",
        "[What it wrote before now comes stream by stream: stdout, then stderr]\n",
      );
    }
    this.append(this.#log, this.#status);
    document.addEventListener("visibilitychange", this);
    this.handleEvent();
  }

  disconnectedCallback() {
    document.removeEventListener("visibilitychange", this);
    this.#following.abort();
  }

  /** A hidden page gives up its stream, since a browser has only six connections to a host. */
  handleEvent() {
    this.#following?.abort();
    this.#following = new AbortController();
    if (!document.hidden) this.#follow(this.#following.signal);
  }

  #behind = (name) => this.getAttribute(name) - this.#offsets[name];

  async #follow(signal) {
    while (!signal.aborted && !this.#hasEnded) {
      try {
        await this.#attach(signal);
      } catch (error) {
        if (signal.aborted) return;
        this.#hasEnded = !error.isOutage && !PASSING.includes(error.reason);
        update(this.#status, sentence(error.message), !this.#hasEnded && " Trying again…");
        await pause(RETRY_MS);
      }
    }
  }

  /** Reads no faster than it can be shown, and returns once that has left it far behind. */
  async #attach(signal) {
    for (const name of STREAMS) this.#skip(name, Math.max(0, this.#behind(name) - TAIL_BYTES));
    const [lease_id, exec_id] = [this.getAttribute("lease"), this.getAttribute("command")];
    const request = {
      lease_id,
      exec_id,
      stdout_offset: this.#offsets.stdout,
      stderr_offset: this.#offsets.stderr,
    };
    update(this.#status, "Following…");
    for await (const message of stream("ExecService/AttachExec", request, signal)) {
      if (signal.aborted || STREAMS.some((it) => this.#behind(it) > 8 * TAIL_BYTES)) return;
      this.#take(message);
      this.#drawing ??= pause(DRAW_MS).then(() => this.#draw());
      if (this.#undrawn > TAIL_BYTES) await this.#drawing;
    }
    if (!this.#hasEnded) await pause(RETRY_MS);
  }

  #skip(name, count) {
    this.#offsets[name] += count;
    if (count > 0) this.#transcript.add("gap", `\n[${bytes(count)} of ${name} are left out]\n`);
  }

  #take(message) {
    for (const name of STREAMS) {
      const chunk = decode(message[name] ?? "");
      this.#skip(name, message[`${name}_gap`] ?? 0);
      this.#offsets[name] += chunk.length;
      this.#undrawn += chunk.length;
      this.#transcript.add(name, this.#decoders[name].decode(chunk, { stream: true }));
    }
    if (message.result) {
      this.#hasEnded = true;
      this.#draw();
      update(this.#status, `It has ended: ${describeResult(message.result)}.`);
    }
  }

  #draw() {
    const log = this.#log;
    // It stays put for a reader who has scrolled up.
    const isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 24;
    update(
      log,
      this.#transcript
        .tail()
        .map(({ id, kind, text }) => h(`span.${kind}`, { "data-key": id }, text)),
    );
    if (isAtEnd) log.scrollTop = log.scrollHeight;
    [this.#drawing, this.#undrawn] = [null, 0];
  }
}

customElements.define("command-output", CommandOutput);
