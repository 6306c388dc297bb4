// The view is kept after the "#", which has no limit on its length and never reaches a log.

import { BLANK, EXAMPLES } from "./examples.js";

// Whether typing may overwrite the present entry of the history. A view that was opened, or that
// was confirmed with Enter, stays there for Back to return to.
let isDraft = false;

export function addressOf(view) {
  const changed = Object.entries(view).filter(
    ([name, value]) => name === "equation" || value !== BLANK[name],
  );
  return `#${new URLSearchParams(changed)}`;
}

export function isShown(view) {
  const shown = viewInAddress();
  return Object.entries({ ...BLANK, ...view }).every(([name, value]) => shown[name] === value);
}

export function viewInAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const usual = given.has("equation") ? BLANK : { ...BLANK, ...Object.values(EXAMPLES)[0] };
  const entries = Object.entries(usual).map(([name, value]) => [name, given.get(name) ?? value]);
  return Object.fromEntries(entries);
}

export function record(view) {
  if (isShown(view)) return;
  history[isDraft ? "replaceState" : "pushState"](null, "", addressOf(view));
  isDraft = true;
}

export function keepEntry() {
  isDraft = false;
}
