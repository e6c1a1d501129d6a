// A model's text, shown as it arrives. It enters the page only as text nodes, and of Markdown it heeds two
// things: an empty line ends a paragraph, and a fence of backticks makes a box. What is shown is only ever added
// to, so a selection outlasts the stream.

const FENCE = /^[ \t]*(`{3,})([^`]*)$/;
const START_OF_FENCE = /^[ \t]*`{0,2}$/;

export class Prose {
  #parent;
  #node = null; // the text of the open paragraph or box
  #fence = ""; // the backticks that opened the box
  #held = ""; // the start of a line that may prove to be a fence
  #isPlainLine = false; // the line can no longer be one
  #breaks = ""; // newlines, which show only between two lines of a block

  constructor(parent) {
    this.#parent = parent;
  }

  add(text) {
    text.split("\n").forEach((piece, index) => {
      if (index > 0) this.endLine();
      this.#held += piece;
      this.#isPlainLine ||= !START_OF_FENCE.test(this.#held) && !FENCE.test(this.#held);
      if (this.#isPlainLine) this.#showHeld();
    });
  }

  endLine() {
    const [, ticks, label] = (!this.#isPlainLine && FENCE.exec(this.#held)) || [];
    const closes = ticks?.length >= this.#fence.length && !label.trim();
    if (this.#fence ? closes : ticks) {
      this.#fence = this.#fence ? "" : ticks;
      this.#node = null;
      this.#held = "";
    } else {
      this.#showHeld();
      this.#breaks += "\n";
    }
    this.#isPlainLine = false;
  }

  #showHeld() {
    if (!this.#held) return;
    // The browser lays a whole block out again when it grows, so a long reply must not be a single one.
    if (!this.#fence && this.#breaks.length > 1) this.#node = null;
    if (this.#node) this.#node.appendData(this.#breaks + this.#held);
    else this.#node = this.#openBlock().appendChild(new Text(this.#held));
    this.#breaks = this.#held = "";
  }

  #openBlock() {
    const block = document.createElement(this.#fence ? "pre" : "p");
    if (this.#fence) block.tabIndex = 0; // so that keys can scroll it
    else block.dir = "auto";
    return this.#parent.appendChild(block);
  }
}
