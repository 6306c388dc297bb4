// A plan's operands and steps as one tree, with what the figures, the drawing and the table need.

import { counted, spell } from "./format.js";

const INDEX_BYTES = 8;

/** The operands and then the steps' results, each at the index that is its number in the plan. */
export function tensorsOf({ plan, shares, estimate }) {
  const tensors = plan.operands.map((operand, number) => ({
    number,
    term: spell(operand.axes.map((label) => plan.labels[label])),
    shape: operand.shape,
    bytes: operandBytes(operand),
    inputs: [],
    isSparse: isSparse(operand),
    notes: [
      ...(isSparse(operand) ? [counted(operand.entries, "entry", "entries")] : []),
      ...["diagonal", "broadcast"]
        .filter((kind) => operand[kind].length)
        .map((kind) => `${kind} ${spell(operand[kind])}`),
    ],
  }));
  plan.steps.forEach((step, position) => {
    const isEarlySum = step.inputs.length === 1 && position < plan.steps.length - 1;
    const sumNotes = isEarlySum && step.summed.length ? [`early sum ${spell(step.summed)}`] : [];
    const tensor = (tensors[step.result] = {
      number: step.result,
      term: step.equation.split("->").at(-1),
      bytes: step.result_bytes,
      inputs: step.inputs.map((number) => tensors[number]),
      isSparse: Boolean(step.sparse),
      notes: step.sparse ? ["sparse"] : sumNotes,
      step,
      position,
      work: step.executed_multiply_adds,
      share: shares[position],
      seconds: estimate?.steps[position],
    });
    for (const input of tensor.inputs) input.reader = tensor;
  });
  return tensors;
}

export function stepsOf(tensors) {
  return tensors.filter(({ step }) => step).sort((a, b) => a.position - b.position);
}

export function costliestFirst(steps) {
  return steps.toSorted((a, b) => b.share - a.share);
}

function isSparse({ entries }) {
  return typeof entries === "number";
}

function operandBytes(operand) {
  const { shape, dtype, entries } = operand;
  if (isSparse(operand)) return entries * (itemBytes(dtype) + INDEX_BYTES * shape.length);
  return shape.reduce((total, length) => total * length, itemBytes(dtype));
}

function itemBytes(dtype) {
  return Number(dtype.match(/\d+/)?.[0] ?? 8) / 8;
}
