// <command-output lease command stdout stderr>: follows a detached command from the end of its output.

import { decode, stream } from "./api.js";
import { h, update } from "./dom.js";
import { bytes, sentence } from "./format.js";

const TAIL_BYTES = 128 << 10;
const MAX_CHARS = 512 << 10;
const MAX_CHUNKS = 2000;
const RETRY_MS = 2000;
/** A terminal's colours, titles and cursor movements. */
// eslint-disable-next-line no-control-regex
const ESCAPES = /\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(\x07|\x1b\\)|[\x00-\x08\x0b-\x1f]/g;

export function describeResult(result) {
  if (result.timed_out) return "timed out";
  if (result.out_of_memory) return "out of memory";
  return result.signal ? `signal ${result.signal}` : `exit ${result.exit_code}`;
}

class CommandOutput extends HTMLElement {
  connectedCallback() {
    if (!this.log) {
      const start = (name) => ({
        offset: Math.max(0, this.getAttribute(name) - TAIL_BYTES),
        decoder: new TextDecoder(),
      });
      this.streams = { stdout: start("stdout"), stderr: start("stderr") };
      this.log = h("pre", { tabindex: 0, role: "log", "aria-label": "Output", "aria-live": "off" });
      this.status = h("p.muted", { role: "status" });
      this.chars = 0;
      this.append(this.log, this.status);
      const skipped = this.streams.stdout.offset + this.streams.stderr.offset;
      if (skipped)
        this.add(
          "gap",
          `[${bytes(skipped)} came before this; \`leasehold attach\` prints all that is kept]\n`,
        );
    }
    document.addEventListener("visibilitychange", this);
    this.handleEvent();
  }

  disconnectedCallback() {
    document.removeEventListener("visibilitychange", this);
    this.following?.abort();
  }

  /** A hidden page gives up its stream, since a browser has only six connections to a host. */
  handleEvent() {
    this.following?.abort();
    this.following = new AbortController();
    if (!document.hidden && !this.hasEnded) this.follow(this.following.signal);
  }

  async follow(signal) {
    const { stdout, stderr } = this.streams;
    while (!signal.aborted && !this.hasEnded) {
      const request = {
        lease_id: this.getAttribute("lease"),
        exec_id: this.getAttribute("command"),
        stdout_offset: stdout.offset,
        stderr_offset: stderr.offset,
      };
      try {
        update(this.status, "Following…");
        for await (const message of stream("ExecService/AttachExec", request, signal))
          this.take(message);
      } catch (error) {
        if (signal.aborted) return;
        this.hasEnded =
          !error.isOutage &&
          !["WORKER_NOT_READY", "PROVIDER_UNAVAILABLE", "AGENT_FAILED"].includes(error.reason);
        update(this.status, sentence(error.message), !this.hasEnded && " Trying again…");
      }
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }

  take(message) {
    for (const [name, it] of Object.entries(this.streams)) {
      const [chunk, gap] = [decode(message[name] ?? ""), message[`${name}_gap`] ?? 0];
      it.offset += chunk.length + gap;
      if (gap) this.add("gap", `\n[${bytes(gap)} are no longer kept]\n`);
      if (chunk.length)
        this.add(name, it.decoder.decode(chunk, { stream: true }).replace(ESCAPES, ""));
    }
    if (message.result) {
      this.hasEnded = true;
      update(this.status, `It has ended: ${describeResult(message.result)}.`);
    }
  }

  add(kind, text) {
    const { log } = this;
    log.append(h(`span.${kind}`, text.slice(-MAX_CHARS)));
    this.chars += log.lastChild.textContent.length;
    while (this.chars > MAX_CHARS || log.childNodes.length > MAX_CHUNKS) {
      this.chars -= log.firstChild.textContent.length;
      log.firstChild.remove();
    }
    // Once for each frame, since measuring lays the text out. It stays put for a reader who has scrolled up.
    this.frame ??= requestAnimationFrame(() => {
      if (log.scrollTop + log.clientHeight >= Math.min(this.height ?? 0, log.scrollHeight) - 24)
        log.scrollTop = log.scrollHeight;
      [this.frame, this.height] = [null, log.scrollHeight];
    });
  }
}

customElements.define("command-output", CommandOutput);
