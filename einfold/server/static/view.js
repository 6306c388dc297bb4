// One plan: its figures, its tree and its table of steps.

import { element } from "./dom.js";
import { bytes, count, percent, spell } from "./format.js";
import { drawTree } from "./tree.js";

const GROUPS = ["batch", "rows", "columns", "summed"];
const MOST_ROWS = 200;

export function showPlan(container, plan) {
  const tensors = describeTensors(plan);
  const steps = tensors.filter((tensor) => tensor.step);
  const largest = Math.max(0, ...steps.slice(0, -1).map((tensor) => tensor.bytes));
  const parts = [
    element(
      "dl",
      {},
      figure("multiply-adds", count(plan.multiply_adds)),
      figure("working memory", bytes(plan.peak_bytes)),
      figure("largest intermediate", bytes(largest)),
      plan.sliced_labels.length ? figure("slices", count(plan.slice_count)) : [],
      figure("backend", plan.backend),
      plan.semiring === "sum-product" ? [] : figure("semiring", plan.semiring),
    ),
    describeWindows(plan).map((line) => element("p", { class: "window" }, line)),
    element("p", { class: "comparison" }),
    ...(plan.sliced_labels.length ? [element("p", { class: "slices" }, describeSlices(plan))] : []),
    element("div", { class: "tree" }, drawTree(tensors)),
    element("div", { class: "steps" }, table(steps)),
  ];
  container.replaceChildren(...parts.flat());
  container.onmouseover = (event) => {
    const number = event.target.closest("[data-tensor]")?.dataset.tensor;
    for (const node of container.querySelectorAll("[data-tensor]")) {
      node.classList.toggle("pointed", node.dataset.tensor === number);
    }
  };
}

export function showComparison(container, plan, other) {
  const line = container.querySelector(".comparison");
  if (!line) return;
  const ratio = plan && other ? plan.multiply_adds / other.multiply_adds : NaN;
  const times = ratio < 100 ? ratio.toFixed(2) : count(Math.round(ratio));
  line.textContent =
    ratio > 1 ? `${times} times the other plan's multiply-adds`
    : ratio < 1 ? "Fewer multiply-adds than the other plan"
    : ratio === 1 ? "As many multiply-adds as the other plan"
    : "";
  line.classList.toggle("worse", ratio > 1);
}

// Operands and then the steps' results, each at the index that is its number in the plan.
function describeTensors(plan) {
  const product = (lengths) => lengths.reduce((total, length) => total * length, 1);
  const itemBytes = (dtype) => Number(dtype.match(/\d+/)?.[0] ?? 8) / 8;
  const tensors = plan.operands.map((operand, number) => ({
    number,
    term: spell(operand.axes.map((label) => plan.labels[label])),
    shape: operand.shape,
    bytes: product(operand.shape) * itemBytes(operand.dtype),
    inputs: [],
    notes: ["diagonal", "broadcast"]
      .filter((kind) => operand[kind].length)
      .map((kind) => `${kind} ${spell(operand[kind])}`),
  }));
  for (const step of plan.steps) {
    const isEarlySum = step.inputs.length === 1 && step !== plan.steps.at(-1);
    tensors[step.result] = {
      number: step.result,
      step,
      term: step.equation.split("->").at(-1),
      bytes: step.result_bytes,
      share: step.multiply_adds / plan.multiply_adds || 0,
      inputs: step.inputs.map((number) => tensors[number]),
      notes: [
        ...(isEarlySum ? [`early sum ${spell(step.summed)}`] : []),
        ...(plan.sliced_labels.length && !step.repeated ? ["once for all slices"] : []),
      ],
    };
  }
  return tensors;
}

function describeWindows({ windows, normalizes }) {
  return windows.map(
    ({ index, length, is_written, boundary }) =>
      `[${index}] ${is_written ? "writes" : "reads"} an axis of ${count(length)}, ` +
      `with boundary ${normalizes ? "normalize" : boundary}`,
  );
}

function describeSlices({ labels, sizes, sliced_labels: sliced, slice_widths: widths }) {
  const counts = sliced.map((label, at) => Math.ceil(sizes[labels.indexOf(label)] / widths[at]));
  const wide = sliced.flatMap((label, at) =>
    widths[at] > 1 ? [`${count(widths[at])} of ${spell([label])}`] : [],
  );
  const chunks = `${count(counts.reduce((total, each) => total * each, 1))} chunks`;
  const taken = wide.length ? ` that take ${wide.join(" and ")}` : "";
  return `Sliced along ${spell(sliced)}, in ${chunks}${taken}. Sizes are those of one chunk.`;
}

function figure(name, value) {
  return element("div", {}, element("dd", {}, value), element("dt", {}, name));
}

function table(steps) {
  const costliest = new Set(steps.toSorted((a, b) => b.share - a.share).slice(0, MOST_ROWS));
  const heads = ["step", ...GROUPS, "multiply-adds", "result", "kernel"];
  return element(
    "table",
    {},
    steps.length > MOST_ROWS
      ? element("caption", {}, `The ${MOST_ROWS} costliest of ${count(steps.length)} steps`)
      : [],
    element("thead", {}, element("tr", {}, heads.map((head) => element("th", {}, head)))),
    element("tbody", {}, steps.filter((tensor) => costliest.has(tensor)).map(row)),
  );
}

function row({ number, step, share, inputs, notes }) {
  const groups = GROUPS.map((group) =>
    element("td", {}, step[group].length ? element("span", { class: group }, spell(step[group])) : []),
  );
  const operandNotes = inputs.flatMap((input) =>
    input.step ? [] : input.notes.map((note) => `#${input.number} ${note}`),
  );
  const sides = step.equation.split(/(?=->)/).map((side) => element("span", {}, side));
  const origin = `#${number} = ${step.inputs.map((input) => `#${input}`).join(" · ")}`;
  return element(
    "tr",
    { "data-tensor": number },
    element("td", {}, element("code", {}, sides), element("small", {}, origin)),
    groups,
    element(
      "td",
      { class: "number" },
      count(step.multiply_adds),
      element("small", {}, percent(share), element("meter", { value: share })),
    ),
    element("td", { class: "number" }, bytes(step.result_bytes)),
    element(
      "td",
      {},
      step.kernel,
      [...notes, ...operandNotes].map((note) => element("small", { class: "note" }, note)),
    ),
  );
}
