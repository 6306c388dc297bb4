// How the server read the equation and the shapes.

import { button, code, element } from "./dom.js";
import { bytes, count, counted, dimensions } from "./format.js";
import { problem } from "./question.js";

const FIRST_ITEMS = 10;

export function describeReading({ operands, result, labels, mistake }) {
  const tensors = some(
    operands.map((operand) => () => tensor(operand)),
    "operands",
  );
  if (mistake) {
    return [problem({ message: mistake.detail }), operands.length > 0 && line("Read as", tensors)];
  }
  const ofKind = (kind) => labels.filter((label) => label.kind === kind);
  const plain = ofKind("label").toSorted((a, b) => b.is_inferred - a.is_inferred);
  const windows = labels.filter(({ kind }) => kind.endsWith("window"));
  const ellipsis = ofKind("ellipsis");
  const arrow = element("span", { class: "arrow" }, "→");
  const output = element(
    "span",
    { id: "result" },
    arrow,
    tensor(result),
    result.is_sparse ? tag("sparse") : note(bytes(result.bytes)),
  );
  return [
    line("Read as", tensors, output),
    plain.length > 0 &&
      line(
        "Sizes",
        some(
          plain.map((label) => () => size(label)),
          "labels",
        ),
      ),
    ellipsis.length > 0 && line("Ellipsis", explainEllipsis(ellipsis.length), ellipsis.map(size)),
    windows.length > 0 &&
      line(
        "Windows",
        some(
          windows.map((each) => () => axis(each)),
          "windows",
        ),
      ),
  ];
}

function line(name, ...items) {
  return element("div", { class: "line" }, element("b", {}, name), element("div", {}, items));
}

/** The first few items, and a button for the rest. Each is given as a function that makes it. */
function some(makers, noun) {
  const made = (chosen) => chosen.map((make) => make());
  if (makers.length <= FIRST_ITEMS + 2) return made(makers);
  const rest = makers.slice(FIRST_ITEMS);
  const expand = ({ target }) => target.replaceWith(...made(rest));
  const more = button(`${count(rest.length)} more ${noun}`, expand, { class: "link" });
  return [made(makers.slice(0, FIRST_ITEMS)), more];
}

function tensor({ term, shape, entries = null }) {
  const name = term === null ? element("i", {}, "no operand") : term && code(term);
  const lengths = shape ? dimensions(shape) : element("i", {}, "no shape");
  const stored = entries !== null && [" ", tag(counted(entries, "entry", "entries"))];
  return element("span", { class: "tensor" }, name, name && " ", lengths, stored);
}

function size({ name, size, is_inferred }) {
  return element("span", { class: "size" }, code(name), ` = ${size}`, is_inferred && inferred());
}

function axis({ name, size, kind, is_inferred }) {
  const text = ` ${kind === "read window" ? "reads" : "writes"} an axis of ${size}`;
  return element("span", { class: "size" }, code(name), text, is_inferred && inferred());
}

function inferred() {
  return [" ", tag("inferred")];
}

function tag(text) {
  return element("span", { class: "tag" }, text);
}

function explainEllipsis(axes) {
  return note(code("..."), ` stands for ${counted(axes, "axis", "axes")}, which the plans call`);
}

function note(...children) {
  return element("span", { class: "quiet" }, children);
}
