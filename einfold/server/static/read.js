// What people type, turned into the members of a request.

const LABEL = /\[\s*([^\]]*?)\s*\]|[^ \t()]/gu;
const AXIS = new RegExp(`\\([^()]*\\)|${LABEL.source}`, "gu");

export function readShapes(text, equation) {
  if (/[=:]/.test(text)) return shapesByLabel(text, equation);
  const shapes = /[([]/.test(text)
    ? [...text.matchAll(/[([]([^()[\]]*)[)\]]/g)].map((match) => match[1])
    : shapesWithoutBrackets(text);
  return shapes.map((shape) => shape.split(/[\sx×*,]+/i).filter(Boolean).map(readLength));
}

// A comma parts shapes in "9x8, 8x7", and lengths in "9,8 8,7".
function shapesWithoutBrackets(text) {
  const tight = text.replace(/\s*[x×*]\s*/gi, "x");
  return tight.split(tight.includes("x") ? /[\s;,]+/ : /[\s;]+/).filter(Boolean);
}

export function readSizes(text) {
  const pairs = [...text.matchAll(/([^\s,;=:[\]{}"']+)[\]"']?\s*[=:]\s*([^\s,;}]*)/g)];
  if (text.trim() && !pairs.length) throw new Error("Write sizes by label, as in y=64 x=64.");
  return new Map(pairs.map(([, label, length]) => [label, readLength(length)]));
}

function shapesByLabel(text, equation) {
  const sizes = readSizes(text);
  const inputs = equation.split(/-\s*>/)[0];
  if (inputs.includes(".")) throw new Error("With an ellipsis, give each shape, as in 9x8 8x7.");
  const sizeOf = ([letter, name]) => {
    if (!sizes.has(name ?? letter)) throw new Error(`The label ${letter} has no size.`);
    return sizes.get(name ?? letter);
  };
  // A stray parenthesis is passed over, since the server's message points at it.
  const lengthOf = ([axis]) =>
    [...axis.matchAll(LABEL)].reduce((length, label) => length * sizeOf(label), 1);
  return inputs.split(",").map((term) => [...term.matchAll(AXIS)].map(lengthOf));
}

// A split axis needs its labels' sizes as well as its length.
export function sizesInGroups(text, equation) {
  if (!/[=:]/.test(text)) return [];
  const grouped = (equation.split(/-\s*>/)[0].match(/\([^()]*\)/g) ?? []).join("");
  const labels = [...grouped.matchAll(LABEL)].map(([letter, name]) => name ?? letter);
  return [...readSizes(text)].filter(([label]) => labels.includes(label));
}

function readLength(text) {
  if (!/^\d+$/.test(text) || !Number.isSafeInteger(Number(text))) {
    throw new Error(`"${text}" is not the length of an axis. Write shapes as in 9x8 8x7.`);
  }
  return Number(text);
}

export function readStrategy(text) {
  const name = text.trim();
  if (/^(left.to.right|false)$/i.test(name)) return false;
  if (!/^[([]/.test(name)) return name || "auto";
  const entries = [...name.matchAll(/[([]([\d\s,]+)[)\]]/g)];
  return entries.map(([, entry]) => (entry.match(/\d+/g) ?? []).map(Number));
}
