// Numbers and labels as text. Every number on the page is written by one of these.

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const TIME_UNITS = [
  ["years", 31_557_600],
  ["days", 86_400],
  ["hours", 3_600],
  ["min", 60],
  ["s", 1],
  ["ms", 1e-3],
  ["µs", 1e-6],
];
const LONGEST_IN_FULL = 1e13;
const MOST_YEARS = 1e9;

/** The way to write all the counts of a view, so that any two compare at a glance. */
export function notationFor(largest) {
  return largest < LONGEST_IN_FULL ? inFull : asPower;
}

export function count(number) {
  return notationFor(number)(number);
}

function inFull(number) {
  return Math.round(number).toLocaleString("en");
}

function asPower(number) {
  if (!Number.isFinite(number)) return "over 10³⁰⁸";
  const [digits, power] = number.toExponential(2).split("e+");
  return number ? `${digits} × 10${power.replace(/\d/g, (n) => "⁰¹²³⁴⁵⁶⁷⁸⁹"[n])}` : "0";
}

function rounded(number, digits) {
  return number.toLocaleString("en", { maximumSignificantDigits: digits });
}

export function counted(number, one, several = `${one}s`) {
  return `${count(number)} ${number === 1 ? one : several}`;
}

export function times(ratio) {
  return `${ratio < 100 ? rounded(ratio, 3) : count(ratio)} times`;
}

export function bytes(number) {
  const power = Math.floor(Math.log2(Math.max(number, 1)) / 10);
  if (power === 0 || power >= BYTE_UNITS.length) return `${count(number)} B`;
  return `${(number / 1024 ** power).toFixed(1)} ${BYTE_UNITS[power]}`;
}

export function duration(seconds) {
  const near = Number(seconds.toPrecision(2));
  const [unit, length] =
    TIME_UNITS.find(([, length]) => near >= (length > 1 ? 2 * length : length)) ??
    TIME_UNITS.at(-1);
  return near / length > MOST_YEARS ? "over 10⁹ years" : `${rounded(seconds / length, 2)} ${unit}`;
}

export function percent(share) {
  if (share > 0 && share < 0.005) return "<1%";
  return share < 1 && share >= 0.995 ? ">99%" : `${Math.round(share * 100)}%`;
}

/** Lengths have no separators, so that a shape can be typed as it is shown. */
export function dimensions(lengths) {
  return lengths.join("×") || "scalar";
}

export function spell(labels) {
  return labels.map((label) => ([...label].length === 1 ? label : `[${label}]`)).join("");
}

export function clip(text, most) {
  const characters = [...text];
  return characters.length <= most ? text : `${characters.slice(0, most - 1).join("")}…`;
}
