// One plan: its figures, where its cost is, and its tree and table, which point at each other.

import { button, code, element, show } from "./dom.js";
import { bytes, clip, count, counted, duration, percent, spell } from "./format.js";
import { Table } from "./table.js";
import { costliestFirst, stepsOf, tensorsOf } from "./tensors.js";
import { Tree } from "./tree.js";

const NARROWEST_TREE = 200;
const MOST_OF_IT = 0.9;
const LEAST_SEGMENT = 0.015;
const LONGEST_TEXT = 30;
const NORMALIZING = "The figures leave out dividing the result by the weights that are in bounds.";

export class PlanView {
  #measured = element("dd", { class: "measured" });
  #drawing = element("div", { class: "tree" });
  #container;
  #table;
  #resizing;
  #chosen = null;

  constructor(container, answer, notation) {
    Object.assign(this, { answer, notation });
    const tensors = tensorsOf(answer);
    const [steps, tree] = [stepsOf(tensors), new Tree(tensors)];
    this.#container = container;
    this.#table = new Table(steps, notation, () => this.#mark("chosen", this.#chosen));
    const findings = element(
      "div",
      { class: "findings" },
      this.#findings(steps),
      slicing(answer.plan),
      answer.plan.normalizes && element("p", { class: "quiet" }, NORMALIZING),
    );
    show(container, this.#figures(steps), findings, this.#drawing, this.#table.node);

    let width = 0;
    const redraw = () => {
      const now = Math.max(this.#drawing.clientWidth, NARROWEST_TREE);
      if (now === width) return;
      show(this.#drawing, tree.draw((width = now), notation));
      this.#mark("chosen", this.#chosen);
    };
    redraw();
    // Drawing within the observer's own call would resize what it observes.
    this.#resizing = new ResizeObserver(() => requestAnimationFrame(redraw));
    this.#resizing.observe(this.#drawing);

    const under = ({ target, clientX, clientY }) => {
      const { left, top } = this.#drawing.getBoundingClientRect();
      const named = tensors[target.closest("[data-tensor]")?.dataset.tensor];
      return (
        named ?? (this.#drawing.contains(target) ? tree.near(clientX - left, clientY - top) : null)
      );
    };
    container.onpointermove = container.onpointerleave = (event) =>
      this.#mark("pointed", under(event));
    container.onclick = (event) => {
      const tensor = under(event);
      // An operand has no row, so it leads to the step that reads it.
      const step = tensor?.step ? tensor : tensor?.reader;
      if (step && getSelection().isCollapsed) this.#choose(step, event.target.closest("tbody"));
    };
  }

  close() {
    this.#resizing.disconnect();
    this.#container.onpointermove = this.#container.onpointerleave = this.#container.onclick = null;
  }

  showTiming({ answer }) {
    const title =
      answer && (answer.runs > 1 ? `The best of ${count(answer.runs)} runs` : "One run");
    show(this.#measured, answer && element("b", { title }, `${duration(answer.seconds)} measured`));
  }

  #choose(tensor, isInTable) {
    const row = this.#table.reveal(tensor);
    this.#mark("chosen", (this.#chosen = tensor));
    const node = this.#drawing.querySelector(".chosen");
    (isInTable ? node : row).scrollIntoView({ block: "nearest" });
  }

  #mark(name, tensor) {
    for (const node of this.#container.querySelectorAll(`.${name}`)) node.classList.remove(name);
    for (const node of this.#container.querySelectorAll(`[data-tensor="${tensor?.number}"]`)) {
      node.classList.add(name);
    }
  }

  #figures(steps) {
    const { plan, estimate } = this.answer;
    const largest = Math.max(0, ...steps.slice(0, -1).map((tensor) => tensor.bytes));
    const figure = (name, kind, value, more) =>
      element("div", {}, element("dt", {}, name), element("dd", { class: kind }, value), more);
    const time = estimate ? duration(estimate.seconds) : "–";
    return element(
      "dl",
      {},
      figure("Multiply-adds", "work", this.notation(plan.executed_multiply_adds)),
      figure(
        plan.backend === "cuda" ? "Estimated GPU time" : "Estimated time",
        "estimate",
        time,
        this.#measured,
      ),
      figure("Working memory", "memory", bytes(plan.peak_bytes)),
      figure("Largest intermediate", "largest", steps.length > 1 ? bytes(largest) : "none"),
    );
  }

  #findings(steps) {
    const sorted = costliestFirst(steps).filter(({ share }) => share > 0);
    if (!sorted.length) return element("p", {}, "This plan multiplies nothing.");
    const [top] = sorted;
    const link = ({ number }) =>
      button(`#${number}`, null, { class: "link", "data-tensor": number });
    const { equation } = top.step;
    const name = [link(top), equation.length <= LONGEST_TEXT && [" ", code(equation)]];
    let total = 0;
    const most = sorted.findIndex(({ share }) => (total += share) >= MOST_OF_IT) + 1;
    const slowest = steps.reduce((a, b) => (b.seconds > a.seconds ? b : a), top);
    const segments = sorted
      .filter(({ share }, at) => !at || share >= LEAST_SEGMENT)
      .map(({ number, share }) => {
        const style = { width: `${share * 100}%`, opacity: 0.45 + (0.55 * share) / top.share };
        const title = `#${number}: ${percent(share)}`;
        return element("span", { style, title, "data-tensor": number });
      });
    const equals = sorted.filter(({ share }) => share === top.share).length;
    const part = `${percent(top.share)} of the multiply-adds`;
    const sentences = [
      steps.length === 1
        ? ["The only step is ", name, "."]
        : equals > 1
          ? [`The ${count(equals)} costliest steps do ${part} each, starting with `, name, "."]
          : ["The costliest step is ", name, `, with ${part}.`],
      most > equals &&
        most < steps.length / 2 &&
        ` The top ${count(most)} of ${count(steps.length)} steps do ${percent(total)}.`,
      slowest.seconds > 2 * top.seconds && [
        " Step ",
        link(slowest),
        " should take the longest, since it moves more data.",
      ],
    ];
    return [
      element("div", { class: "shares" }, segments),
      element("p", { class: "costliest" }, sentences),
    ];
  }
}

function slicing({ sliced_labels: labels, slice_count: slices }) {
  const along = code(clip(spell(labels), LONGEST_TEXT));
  const text = ` into ${counted(slices, "slice")}. A step's multiply-adds and time are those of all its runs, and its result is that of one.`;
  return (
    labels.length > 0 &&
    element("p", { class: "slices quiet" }, "To fit, it is cut along ", along, text)
  );
}
