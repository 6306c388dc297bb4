// The table of a plan's steps, which sorts by any column and shows a long plan a page at a time.

import { bar, button, code, element, show } from "./dom.js";
import { bytes, count, duration, percent, spell } from "./format.js";

const GROUPS = ["batch", "rows", "columns", "summed"];
const COLUMNS = { position: "Step", share: "Multiply-adds", seconds: "Est. time", bytes: "Result" };
const FIRST_ROWS = 12;
const MORE_ROWS = 100;

export class Table {
  node = element("div", { class: "steps" });
  #steps;
  #notation;
  #onDraw;
  #key;
  #isDescending;
  #shown = FIRST_ROWS;
  /** A step that has a row whatever its place in the order. */
  #revealed = null;

  constructor(steps, notation, onDraw) {
    [this.#steps, this.#notation, this.#onDraw] = [steps, notation, onDraw];
    this.#isDescending = steps.length > FIRST_ROWS;
    this.#key = this.#isDescending ? "share" : "position";
    this.#draw();
  }

  /** The row of a step, which is added if it was not shown. */
  reveal(tensor) {
    const find = () => this.node.querySelector(`[data-tensor="${tensor.number}"]`);
    if (!find()) {
      this.#revealed = tensor;
      this.#draw();
    }
    return find();
  }

  #draw() {
    const [key, sign] = [this.#key, this.#isDescending ? -1 : 1];
    const sorted = this.#steps.toSorted((a, b) => sign * (a[key] - b[key]) || 0);
    const rows = sorted.filter((tensor, at) => at < this.#shown || tensor === this.#revealed);
    const more = () => {
      this.#shown += MORE_ROWS;
      this.#draw();
    };
    const heads = Object.entries(COLUMNS).map(([key, name]) => this.#head(key, name));
    const table = element(
      "table",
      {},
      element("thead", {}, element("tr", {}, heads)),
      rows.map((tensor) => row(tensor, this.#notation)),
    );
    const part = `${count(rows.length)} of ${count(sorted.length)} steps`;
    const rest = element("p", {}, part, button("Show more", more, { class: "link" }));
    show(this.node, sorted.length > 0 && table, rows.length < sorted.length && rest);
    this.#onDraw();
  }

  #head(key, name) {
    const sort = () => {
      this.#isDescending = key === this.#key ? !this.#isDescending : key !== "position";
      this.#key = key;
      this.#draw();
      this.node.querySelector("[aria-sort] button").focus();
    };
    const order = this.#isDescending ? "descending" : "ascending";
    return element("th", key === this.#key ? { "aria-sort": order } : {}, button(name, sort));
  }
}

/** A step's figures, and under them its details. */
function row({ number, step, work, share, seconds, inputs, notes }, notation) {
  const groups = GROUPS.filter((group) => step[group].length).map((group) =>
    element("span", { class: group }, `${group} `, code(spell(step[group]))),
  );
  const tags = [
    ...notes,
    ...inputs.flatMap((x) => (x.step ? [] : x.notes.map((note) => `#${x.number} ${note}`))),
    ...(step.runs > 1 ? [`runs ${count(step.runs)} times`] : []),
  ];
  const name = button(`#${number}`, null, { class: "number", title: "Show it in the tree" });
  const [given, made] = step.equation.split(/(?=->)/);
  const figures = [
    element("div", { class: "name" }, name, code(given, element("span", {}, made))),
    element(
      "div",
      { class: "cost" },
      element("small", {}, bar(share), percent(share)),
      notation(work),
    ),
    seconds === undefined ? "–" : duration(seconds),
    bytes(step.result_bytes),
  ];
  const details = [
    element("span", {}, `from ${step.inputs.map((input) => `#${input}`).join(", ")}`),
    groups,
    element("span", { class: "kernel" }, step.kernel),
    tags.map((tag) => element("span", { class: "tag" }, tag)),
  ];
  return element(
    "tbody",
    { "data-tensor": number },
    element(
      "tr",
      { class: "figures" },
      figures.map((each) => element("td", {}, each)),
    ),
    element("tr", {}, element("td", { colspan: figures.length }, element("p", {}, details))),
  );
}
