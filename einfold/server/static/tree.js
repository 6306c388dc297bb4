// The contraction tree as SVG: operands along the top, and the result at the bottom.

import { shape } from "./dom.js";
import { bytes, clip, count, percent } from "./format.js";

// In pixels. A tree of many operands has dots in place of boxes, with the text in tooltips.
const BOXES = { column: 106, row: 58, width: 98, height: 36, top: 34 };
const DOTS = { column: 12, row: 10, width: 8, height: 8, top: 4 };
const MOST_BOXED_OPERANDS = 24;
const CHARACTERS_PER_BOX = 11;
const WIDEST_LINE = 7;
const LEAST_SCALE = 0.7; // A wider tree scrolls.

export function drawTree(tensors) {
  const root = tensors.at(-1);
  const operands = tensors.filter((tensor) => !tensor.step).length;
  const grid = operands <= MOST_BOXED_OPERANDS ? BOXES : DOTS;
  const places = layOut(tensors, grid);
  const width = operands * grid.column;
  const height = places.get(root).y + grid.height / 2 + 4;
  const largest = Math.max(1, ...tensors.map((tensor) => tensor.bytes));

  const lines = tensors.flatMap((tensor) =>
    tensor.inputs.map((input) => {
      const [from, to] = [places.get(input), places.get(tensor)];
      const weight = Math.sqrt(input.bytes / largest) || 0;
      const end = to.x + (Math.sign(from.x - to.x) * grid.width) / 6;
      const [top, bottom] = [to.y - grid.row + grid.height / 2, to.y - grid.height / 2];
      const middle = (top + bottom) / 2;
      return shape("path", {
        d: `M${from.x} ${from.y}V${top}C${from.x} ${middle} ${end} ${middle} ${end} ${bottom}v2`,
        "stroke-width": 1 + weight * (grid === BOXES ? WIDEST_LINE : 2),
      });
    }),
  );
  const costliest = Math.max(...tensors.map((tensor) => tensor.share ?? 0)) || 1;
  const nodes = tensors.map((tensor) =>
    drawNode(tensor, places.get(tensor), grid, tensor.share / costliest),
  );
  const label = `The contraction tree of ${operands} operands`;
  const viewBox = `0 0 ${width} ${height}`;
  const tree = shape("svg", { viewBox, role: "img", "aria-label": label }, lines, nodes);
  tree.style.width = `clamp(${width * LEAST_SCALE}px, 100%, ${width}px)`;
  return tree;
}

// Operands stand in the order that a walk of the tree meets them, so no lines cross.
function layOut(tensors, grid) {
  const places = new Map();
  const pending = [tensors.at(-1)];
  while (pending.length) {
    const tensor = pending.pop();
    const x = (places.size + 0.5) * grid.column;
    if (!tensor.step) places.set(tensor, { x, y: grid.top + grid.height / 2 });
    pending.push(...tensor.inputs.toReversed());
  }
  for (const tensor of tensors.filter((each) => each.step)) {
    const above = tensor.inputs.map((input) => places.get(input));
    const x = (above[0].x + above.at(-1).x) / 2;
    places.set(tensor, { x, y: Math.max(...above.map(({ y }) => y)) + grid.row });
  }
  return places;
}

function drawNode(tensor, { x, y }, grid, heat) {
  const { number, step, term, notes } = tensor;
  const detail = step
    ? `${step.inputs.length > 1 ? percent(tensor.share) : "sum"} · ${bytes(tensor.bytes)}`
    : tensor.shape.join("×") || "scalar";
  const tooltip = step
    ? [step.equation, `${count(step.multiply_adds)} multiply-adds`, detail, step.kernel]
    : [term, detail, bytes(tensor.bytes)];
  const box = {
    x: -grid.width / 2,
    y: -grid.height / 2,
    width: grid.width,
    height: grid.height,
    rx: Math.min(grid.height / 2, 7),
  };
  const node = shape(
    "g",
    { class: step ? "step" : "operand", transform: `translate(${x} ${y})`, "data-tensor": number },
    shape("title", {}, [`#${number}`, ...tooltip, ...notes].join("\n")),
    shape("rect", box),
    step ? shape("rect", { ...box, class: "heat", "fill-opacity": 0.55 * heat }) : [],
  );
  if (grid === BOXES) {
    const name = [shape("tspan", {}, `#${number} `), clip(term, CHARACTERS_PER_BOX - 3) || "()"];
    node.append(
      shape("text", { y: -3, class: "term" }, name),
      shape("text", { y: 11 }, clip(detail, CHARACTERS_PER_BOX + 5)),
      ...notes.map((note, at) =>
        shape("text", { y: -23 - 12 * at, class: "note" }, clip(note, CHARACTERS_PER_BOX + 6)),
      ),
    );
  }
  return node;
}
