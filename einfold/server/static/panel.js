// One of the two sides: its strategy's fields, and the plan that they give.

import { code, element, show } from "./dom.js";
import { PlanView } from "./plan.js";
import { problem, Question } from "./question.js";

export class Panel {
  #view = null;
  #asked = null;

  /** `side` is its section's id, which also begins its fields' names. */
  constructor(side, letter, onChange) {
    Object.assign(this, { side, letter });
    this.planning = new Question("plan", onChange);
    this.timing = new Question("time", onChange);
    const section = document.getElementById(side);
    section.append(document.getElementById("panel").content.cloneNode(true));
    this.find = (selector) => section.querySelector(selector);
    this.find(".letter").textContent = letter;
    const strategy = Object.assign(this.find(".strategy"), { name: side });
    this.find(".minimize").name = `${side}-minimize`;
    this.find(".limit").name = `${side}-limit`;
    this.find(".copy").addEventListener("click", () => this.#copy());
    this.presets = [...section.querySelectorAll(".presets button")];
    for (const preset of this.presets) {
      preset.addEventListener("click", () => {
        strategy.value = preset.textContent;
        preset.focus();
        strategy.form.requestSubmit();
      });
    }
  }

  plan(shared, view) {
    const [optimize, minimize, limit] = ["", "-minimize", "-limit"].map(
      (end) => view[this.side + end],
    );
    const asked = { ...shared, optimize, minimize, memory_limit: limit };
    if (JSON.stringify(asked) !== JSON.stringify(this.#asked)) this.timing.forget();
    this.planning.ask((this.#asked = asked));
  }

  /** Run the very plan that is shown, which another search might not find again. */
  async time() {
    const { answer } = this.planning;
    if (answer) await this.timing.ask({ ...this.#asked, optimize: answer.saved });
  }

  clear() {
    this.planning.forget();
    this.timing.forget();
  }

  draw(notation) {
    const { answer, failure, isPending, isSlow } = this.planning;
    const body = this.find(".plan");
    const isKept = answer
      ? answer === this.#view?.answer && notation === this.#view.notation
      : false;
    const strategy = this.find(".strategy").value.trim();
    for (const preset of this.presets) preset.ariaPressed = preset.textContent === strategy;
    body.ariaBusy = isPending;
    this.find(".copy").disabled = !answer;
    if (!isKept) this.find(".python").hidden = true;
    if (!isKept && (isSlow || !isPending)) {
      this.#view?.close();
      this.#view = answer && new PlanView(body, answer, notation);
      if (failure) show(body, problem(failure));
      else if (isSlow) this.#showWaiting(body);
      else if (!answer) show(body, element("p", { class: "empty" }, "No plan yet."));
    }
    this.#view?.showTiming(this.timing);
  }

  #showWaiting(body) {
    if (!body.querySelector(".waiting"))
      show(body, this.planning.waiting("Searching for an order…"));
  }

  /** The line is also shown, since a page that is served over plain HTTP has no clipboard. */
  async #copy() {
    const line = code(this.planning.answer.python);
    const status = element("small", { role: "status" });
    show(this.find(".python"), status, line).hidden = false;
    try {
      await navigator.clipboard.writeText(line.textContent);
      status.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(line);
      status.textContent = "Selected, for you to copy";
    }
  }
}
