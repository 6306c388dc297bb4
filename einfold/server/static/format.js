// Numbers and labels, written as a printed plan writes them.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

export function count(number) {
  if (!Number.isFinite(number)) return "over 1e308";
  return number < 1e7 ? number.toLocaleString("en") : number.toExponential(2).replace("e+", "e");
}

export function bytes(number) {
  const power = Math.floor(Math.log2(Math.max(number, 1)) / 10);
  if (power === 0 || power >= UNITS.length) return `${count(number)} B`;
  return `${(number / 1024 ** power).toFixed(1)} ${UNITS[power]}`;
}

export function percent(share) {
  return share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`;
}

export function spell(labels) {
  return labels.map((label) => ([...label].length === 1 ? label : `[${label}]`)).join("");
}

export function clip(text, most) {
  const characters = [...text];
  return characters.length <= most ? text : `${characters.slice(0, most - 1).join("")}…`;
}
