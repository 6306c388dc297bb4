// The contraction tree as SVG: operands along the top, and the result at the bottom. It is drawn
// for the width at hand, with boxes where they fit and with dots where they do not.

import { shape } from "./dom.js";
import { bytes, clip, dimensions, percent } from "./format.js";
import { costliestFirst, stepsOf } from "./tensors.js";

// In pixels.
const BOX = {
  narrowest: 50,
  widest: 136,
  gap: 6,
  height: 36,
  row: 56,
  note: 13,
  noted: 60,
  roomy: 88,
};
const DOTS = { margin: 12, top: 18, tallest: 300, row: 26, numbered: 19, reach: 24 };
const TERM_CHARACTER = 7.4;
const DETAIL_CHARACTER = 5.8;
const LABEL_SPACING = { x: 76, y: 16 };
const MOST_LABELS = 3;
const LEAST_LABELLED_SHARE = 0.05;

export class Tree {
  #tensors;
  #places = new Map();
  #reach = 0;

  constructor(tensors) {
    this.#tensors = tensors;
    this.operands = tensors.filter(({ step }) => !step).length;
  }

  draw(width, notation) {
    const steps = stepsOf(this.#tensors);
    const hasBoxes = width / this.operands >= BOX.narrowest;
    const grid = hasBoxes ? this.#boxGrid(width) : this.#dotGrid(width, steps);
    this.#places = layOut(this.#tensors, steps, grid);
    this.#reach = hasBoxes ? grid.column / 2 : DOTS.reach;
    const largest = Math.max(1, ...this.#tensors.map((tensor) => finite(tensor.bytes)));
    const costliest = costliestFirst(steps);
    const lines = steps.flatMap((tensor) =>
      tensor.inputs.map((input) => {
        const weight = Math.sqrt(finite(input.bytes) / largest);
        const d = (hasBoxes ? curve : elbow)(
          this.#places.get(input),
          this.#places.get(tensor),
          grid,
        );
        const thinnest = input.step ? Math.max(grid.thinnest, 1) : grid.thinnest;
        return shape("path", { d, "stroke-width": thinnest + weight * grid.thickest });
      }),
    );
    const labelled = hasBoxes ? [] : this.#apart(costliest);
    // The costliest are drawn last, and so on top.
    const nodes = [...this.#tensors.filter(({ step }) => !step), ...costliest.toReversed()].map(
      (tensor) => {
        const { x, y } = this.#places.get(tensor);
        const heat = tensor.share / costliest[0]?.share || 0;
        const marks = [labelled.includes(tensor) && "named", tensor.isSparse && "sparse"];
        const attributes = {
          class: [tensor.step ? "step" : "operand", ...marks.filter(Boolean)].join(" "),
          transform: `translate(${x} ${y})`,
          "data-tensor": tensor.number,
        };
        const parts = hasBoxes
          ? box(tensor, heat, grid)
          : dot(tensor, heat, grid, this.#freeSide(tensor, width));
        return shape("g", attributes, shape("title", {}, tooltip(tensor, notation)), parts);
      },
    );
    const bottom = Math.max(...[...this.#places.values()].map(({ y }) => y));
    const height = Math.ceil(bottom + (hasBoxes ? BOX.height / 2 + 2 : DOTS.top));
    const label = `The contraction tree of ${this.operands} operands`;
    const kind = hasBoxes ? "boxes" : "dots";
    const attributes = { width, height, class: kind, role: "img", "aria-label": label };
    return shape("svg", attributes, lines, nodes);
  }

  /** The tensor that is nearest to a point, since dots are too small to hit. */
  near(x, y) {
    let [best, least] = [null, this.#reach];
    for (const [tensor, place] of this.#places) {
      const distance = Math.hypot(place.x - x, place.y - y);
      if (distance < least) [best, least] = [tensor, distance];
    }
    return best;
  }

  #boxGrid(width) {
    const column = Math.min(width / this.operands, BOX.widest);
    const notes = Math.max(...this.#tensors.map(({ step, notes }) => (step ? 0 : notes.length)));
    const top = BOX.height / 2 + 2 + notes * BOX.note;
    const left = (width - column * this.operands) / 2;
    return { column, left, top, row: BOX.row, thinnest: 1.25, thickest: 6 };
  }

  #dotGrid(width, steps) {
    const levels = new Map();
    for (const tensor of steps) {
      levels.set(tensor, 1 + Math.max(...tensor.inputs.map((input) => levels.get(input) ?? 0)));
    }
    const column = (width - 2 * DOTS.margin) / this.operands;
    const row = Math.min(DOTS.tallest / (levels.get(steps.at(-1)) ?? 1), DOTS.row);
    const [thinnest, thickest] = [Math.min(column / 5, 1), Math.min(column / 4, 3)];
    return { column, left: DOTS.margin, top: DOTS.top, row, thinnest, thickest };
  }

  /** Where a dot's label goes, as 1 for right or -1 for left: away from the line to its reader. */
  #freeSide(tensor, width) {
    const { x } = this.#places.get(tensor);
    if (x < LABEL_SPACING.x || x > width - LABEL_SPACING.x) return x < width / 2 ? 1 : -1;
    return this.#places.get(tensor.reader)?.x > x ? -1 : 1;
  }

  /** Those of the costliest steps whose labels would not run into each other. */
  #apart(costliest) {
    const isClear = (a, b) =>
      ["x", "y"].some((axis) => {
        return (
          Math.abs(this.#places.get(a)[axis] - this.#places.get(b)[axis]) > LABEL_SPACING[axis]
        );
      });
    const first = costliest
      .slice(0, MOST_LABELS)
      .filter(({ share }, at) => share > (at ? LEAST_LABELLED_SHARE : 0));
    return first.filter((tensor, at) =>
      first.slice(0, at).every((other) => isClear(tensor, other)),
    );
  }
}

// Operands stand in the order that a walk of the tree meets them, so no lines cross. The walk goes
// to the lowest number first, which keeps the equation's order wherever it can.
function layOut(tensors, steps, grid) {
  const [places, lowest] = [new Map(), new Map()];
  const lowestIn = (tensor) => lowest.get(tensor) ?? tensor.number;
  for (const tensor of steps) lowest.set(tensor, Math.min(...tensor.inputs.map(lowestIn)));
  const pending = tensors.filter(({ reader }) => !reader).reverse();
  while (pending.length) {
    const tensor = pending.pop();
    const x = grid.left + (places.size + 0.5) * grid.column;
    if (!tensor.step) places.set(tensor, { x, y: grid.top });
    pending.push(...tensor.inputs.toSorted((a, b) => lowestIn(b) - lowestIn(a)));
  }
  for (const tensor of steps) {
    const above = tensor.inputs.map((input) => places.get(input));
    const x = (above[0].x + above.at(-1).x) / 2;
    places.set(tensor, { x, y: Math.max(...above.map(({ y }) => y)) + grid.row });
  }
  return places;
}

function curve(from, to, grid) {
  const end = to.x + (Math.sign(from.x - to.x) * grid.column) / 7;
  const [top, bottom] = [to.y - grid.row + BOX.height / 2, to.y - BOX.height / 2];
  const middle = (top + bottom) / 2;
  return `M${from.x} ${from.y}V${top}C${from.x} ${middle} ${end} ${middle} ${end} ${bottom}v2`;
}

function elbow(from, to) {
  const radius = Math.min(Math.abs(to.x - from.x), to.y - from.y, 6);
  const turn = from.x + Math.sign(to.x - from.x) * radius;
  return `M${from.x} ${from.y}V${to.y - radius}Q${from.x} ${to.y} ${turn} ${to.y}H${to.x}`;
}

function box(tensor, heat, grid) {
  const { number, step, term, notes } = tensor;
  const width = grid.column - BOX.gap;
  const frame = { x: -width / 2, y: -BOX.height / 2, width, height: BOX.height, rx: 7 };
  const [room, detailRoom] = [TERM_CHARACTER, DETAIL_CHARACTER].map((n) =>
    Math.floor((width - 4) / n),
  );
  const name = `#${number} `;
  const share =
    step && (step.inputs.length > 1 ? percent(tensor.share) : step.summed.length ? "sum" : "copy");
  const size = width >= BOX.roomy ? ` · ${bytes(tensor.bytes)}` : "";
  const details = step ? [share + size, share] : [dimensions(tensor.shape), bytes(tensor.bytes)];
  const detail = details.find((text) => text.length <= detailRoom);
  const title = [shape("tspan", {}, name), clip(term || "()", Math.max(room - name.length + 1, 2))];
  return [
    shape("rect", frame),
    step && shape("rect", { ...frame, class: "heat", "fill-opacity": 0.5 * heat }),
    shape("text", { y: -3, class: "term" }, title),
    detail && shape("text", { y: 11 }, detail),
    notes.map((note, at) => {
      const y = -BOX.height / 2 - 5 - BOX.note * at;
      return width >= BOX.noted && shape("text", { y, class: "note" }, clip(note, detailRoom + 2));
    }),
  ];
}

function dot({ number, step, share }, heat, grid, side) {
  const least = Math.min(grid.column / 2.5, 2.5);
  const r = least + (step ? Math.min(2 + grid.column / 2, 5) * Math.sqrt(heat) : 0);
  if (!step) {
    const isNumbered = grid.column >= DOTS.numbered;
    return [shape("circle", { r }), isNumbered && shape("text", { y: -8 }, `${number}`)];
  }
  return [
    shape("circle", { r }),
    shape("circle", { r, class: "heat", "fill-opacity": Math.sqrt(heat) }),
    shape(
      "text",
      { x: side * (r + 3), y: 15, class: `name ${side > 0 ? "start" : "end"}` },
      `#${number} · ${percent(share)}`,
    ),
  ];
}

function tooltip(tensor, notation) {
  const { number, step, term, notes } = tensor;
  const facts = step
    ? [`#${number} ${step.equation}`, `${notation(tensor.work)} multiply-adds`, step.kernel]
    : [`#${number} ${term}`, dimensions(tensor.shape)];
  return [...facts, bytes(tensor.bytes), ...notes].join("\n");
}

function finite(number) {
  return Math.min(number, Number.MAX_VALUE);
}
