// The end of a command's output, as a terminal would leave it, without its colours.

const MAX_LINES = 2000;
const MAX_CHARS = 256 << 10;
/** A piece grows only this long, so that most of what is drawn stays as it is. */
const PIECE_CHARS = 4096;
const ESCAPES =
  // eslint-disable-next-line no-control-regex
  /\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(\x07|\x1b\\)|[\x00-\x08\x0b\x0c\x0e-\x1f]/g;

/** What follows a carriage return replaces its line, as in a progress bar. */
const overwrite = (line) => line.slice(line.replace(/\r{1,4}$/, "").lastIndexOf("\r") + 1);

export class Transcript {
  #pieces = [];
  #count = 0;

  add(kind, text) {
    if (!text) return;
    const last = this.#pieces.at(-1);
    const goesOn =
      last?.kind === kind && (last.text.length < PIECE_CHARS || !last.text.endsWith("\n"));
    const piece = goesOn ? this.#pieces.pop() : { id: ++this.#count, kind, text: "" };
    const lines = (piece.text + text.slice(-MAX_CHARS).replace(ESCAPES, ""))
      .slice(-MAX_CHARS)
      .split("\n")
      .slice(-MAX_LINES - 1);
    this.#pieces.push({
      ...piece,
      text: lines.map(overwrite).join("\n"),
      lines: Math.max(1, lines.length - 1),
    });
  }

  /** Forgets the pieces that are beyond the limits, and returns the others. */
  tail() {
    let [lines, chars] = [0, 0];
    const last = this.#pieces.findLastIndex(
      (it) => (lines += it.lines) >= MAX_LINES || (chars += it.text.length) >= MAX_CHARS,
    );
    this.#pieces.splice(0, last);
    return this.#pieces;
  }
}
