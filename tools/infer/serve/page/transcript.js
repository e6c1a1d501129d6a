// The conversation as it is shown.
import { Prose } from "./prose.js";

const NEAR_END_PIXELS = 40;

function fromTemplate(id) {
  return document.getElementById(id).content.firstElementChild.cloneNode(true);
}

function describeSpeed({ predicted_n: count, predicted_per_second: rate }) {
  const tokens = count === 1 ? "1 token" : `${count} tokens`;
  return rate > 0 ? `${tokens} · ${rate.toFixed(1)} tokens/s` : tokens;
}

// A question, and its reply so far.
class Turn {
  content = "";
  reasoning = "";
  #question = fromTemplate("question");
  #reply = fromTemplate("reply");
  #contentProse = new Prose(this.#part(".content"));
  #reasoningProse = new Prose(this.#part(".reasoning"));
  #finishReason;
  #timings;

  constructor(parent, question) {
    this.question = question;
    this.#question.querySelector("p").textContent = question;
    parent.append(this.#question, this.#reply);
  }

  get isEmpty() {
    return !this.content && !this.reasoning;
  }

  // The model's template decides whether earlier reasoning is read again.
  get messages() {
    return [
      { role: "user", content: this.question },
      { role: "assistant", content: this.content, reasoning_content: this.reasoning || undefined },
    ];
  }

  take(chunk) {
    const choice = chunk.choices?.[0];
    const content = choice?.delta?.content ?? "";
    const reasoning = choice?.delta?.reasoning_content ?? "";
    this.content += content;
    this.reasoning += reasoning;
    this.#contentProse.add(content);
    this.#reasoningProse.add(reasoning);
    if (reasoning.trim()) this.#part("details").hidden = false;
    this.#finishReason = choice?.finish_reason ?? this.#finishReason;
    this.#timings = chunk.timings ?? this.#timings;
  }

  // Returns what a screen reader should say: the whole reply once, rather than each piece as it came.
  finish({ wasStopped = false, error = "" }) {
    const note = [
      wasStopped && "Stopped",
      this.#finishReason === "length" && "Cut off at the length limit",
      this.#timings && describeSpeed(this.#timings),
    ].filter(Boolean).join(" · ");
    this.#contentProse.endLine();
    this.#reasoningProse.endLine();
    this.#part(".error").textContent = error;
    this.#part(".note").textContent = note;
    this.#reply.removeAttribute("aria-busy");
    return [!wasStopped && this.content, error, note].filter(Boolean).join("\n");
  }

  remove() {
    this.#question.remove();
    this.#reply.remove();
  }

  #part(selector) {
    return this.#reply.querySelector(selector);
  }
}

export class Transcript {
  #view;
  #turns = [];
  #follows = true; // the reader is at the end, and is kept there
  #top = 0; // where the view was last seen or put

  constructor(view) {
    this.#view = view;
    view.addEventListener("scroll", () => this.#noticeScroll());
    // Whoever unfolds reasoning wants to read it from its start.
    view.addEventListener("toggle", () => (this.#follows = this.#gap < NEAR_END_PIXELS), { capture: true });
    new ResizeObserver(() => this.follow()).observe(view);
  }

  get messages() {
    return this.#turns.flatMap((turn) => turn.messages);
  }

  begin(question) {
    this.#turns.push(new Turn(this.#view, question));
    this.#follows = true;
    this.follow();
    return this.#turns.at(-1);
  }

  withdrawLast() {
    this.#turns.pop().remove();
  }

  clear() {
    while (this.#turns.length) this.withdrawLast();
  }

  // Waits for the next frame, so that a fast stream does not force a layout for each chunk.
  follow() {
    requestAnimationFrame(() => {
      this.#noticeScroll();
      if (this.#follows) this.#view.scrollTop = this.#view.scrollHeight;
      this.#top = this.#view.scrollTop;
    });
  }

  get #gap() {
    return this.#view.scrollHeight - this.#view.scrollTop - this.#view.clientHeight;
  }

  // The stream opens a gap too, so only a move upward counts as leaving the end.
  #noticeScroll() {
    const top = this.#view.scrollTop;
    if (top < this.#top) this.#follows = this.#gap < 2;
    else if (top > this.#top) this.#follows ||= this.#gap < NEAR_END_PIXELS;
    this.#top = top;
  }
}
