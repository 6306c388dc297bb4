// One question to the server, of which only the latest asking counts.

import { button, element } from "./dom.js";
import { ask, Failure } from "./server.js";

const PATIENCE_MILLISECONDS = 400; // An answer that comes sooner replaces the last without a blink.

export const STOPPED = new Failure("Stopped", "You stopped it before it was done.", true);

export class Question {
  answer = null;
  failure = null;
  isPending = false;
  /** Whether it has been pending for long enough to say so. */
  isSlow = false;
  #asked = null;
  #request = null;
  #since = 0;

  /** `onChange` is called whenever one of the public fields has changed. */
  constructor(name, onChange) {
    Object.assign(this, { name, onChange });
  }

  /** Ask, unless the same is already answered or under way. It resolves when this asking ends. */
  async ask(fields) {
    const asked = JSON.stringify(fields);
    if (asked === this.#asked && !this.failure) return;
    this.#request?.abort();
    const { signal } = (this.#request = new AbortController());
    [this.#asked, this.#since] = [asked, Date.now()];
    this.#become({ isPending: true, isSlow: this.isSlow });
    const timer = setTimeout(
      () => signal.aborted || this.#become({ isPending: true, isSlow: true }),
      PATIENCE_MILLISECONDS,
    );
    let outcome;
    try {
      outcome = { answer: await ask(this.name, fields, signal) };
    } catch (failure) {
      outcome = { failure };
    }
    clearTimeout(timer);
    if (!signal.aborted) this.#become(outcome);
  }

  /** Let the same be asked again if it is slow, since its request may hang for good. */
  expire() {
    if (this.isSlow) this.#asked = null;
  }

  /** Drop the answer, and any request for one. */
  forget(failure = null) {
    this.#request?.abort();
    this.#asked = null;
    this.#become({ failure });
  }

  /** What to show while it is slow. */
  waiting(text) {
    const clock = element("span", { class: "clock", "aria-hidden": true });
    const timer = setInterval(() => {
      clock.textContent = `${Math.floor((Date.now() - this.#since) / 1000)} s`;
      if (!clock.isConnected) clearInterval(timer);
    }, 1000);
    const stop = () => this.forget(STOPPED);
    return element("p", { class: "waiting", role: "status" }, text, clock, button("Stop", stop));
  }

  #become(state) {
    Object.assign(this, { answer: null, failure: null, isPending: false, isSlow: false }, state);
    this.onChange();
  }
}

function asSentence(text) {
  const capitalised = text.replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase());
  return /[.:?]$/.test(text) ? capitalised : `${capitalised}.`;
}

/** A failure, or a mistake. Any lines after a message's first point at a place in the text. */
export function problem({ title, message, mayPass }) {
  const [cause, ...pointer] = message.split("\n");
  return element(
    "div",
    { class: "problem", role: "alert" },
    title && element("strong", {}, title),
    element("p", {}, asSentence(cause)),
    pointer.length > 0 && element("pre", {}, pointer.join("\n")),
    mayPass && element("button", { type: "submit", form: "query" }, "Try again"),
  );
}
