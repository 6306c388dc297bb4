// The form: the server reads what is typed, and then plans it once for each side.

import { addressOf, isShown, keepEntry, record, viewInAddress } from "./address.js";
import { element, show } from "./dom.js";
import { BLANK, EXAMPLES } from "./examples.js";
import { notationFor } from "./format.js";
import { Panel } from "./panel.js";
import { problem, Question } from "./question.js";
import { describeReading } from "./reading.js";
import { showVerdict, timeOnRequest } from "./verdict.js";

const TYPING_MILLISECONDS = 300;
const OPTIONS = ["dtype", "semiring", "boundary", "sizes", "entries"];
const SHARED = ["equation", "shapes", ...OPTIONS];

const form = document.getElementById("query");
const readingBox = document.getElementById("reading");
const options = form.querySelector("details");
const wide = matchMedia("(min-width: 640px)");
const reading = new Question("read", showReading);
const panels = [new Panel("left", "A", showPlans), new Panel("right", "B", showPlans)];
const links = Object.entries(EXAMPLES).map(([name, view]) => {
  return [element("a", { href: addressOf(view) }, name), view];
});
let typing;

async function refresh() {
  clearTimeout(typing);
  const view = Object.fromEntries(new FormData(form));
  record(view);
  for (const [link, example] of links) link.ariaCurrent = isShown(example) ? "true" : null;
  const shared = Object.fromEntries(SHARED.map((name) => [name, view[name]]));
  if (!view.equation.trim()) return reading.forget();
  await reading.ask(shared);
  if (!reading.answer || reading.answer.mistake) return;
  const latest = Object.fromEntries(new FormData(form));
  if (SHARED.some((name) => latest[name] !== shared[name])) return; // Another refresh is due.
  for (const panel of panels) panel.plan(shared, latest);
}

function showReading() {
  const { answer, failure, isPending, isSlow } = reading;
  readingBox.ariaBusy = document.body.ariaBusy = isPending;
  if (isPending && !isSlow) return;
  for (const name of SHARED)
    form.elements[name].ariaInvalid = name === answer?.mistake?.field || null;
  const hint = element("p", { class: "quiet" }, "Type an equation, or choose an example.");
  const content = answer
    ? describeReading(answer)
    : failure
      ? problem(failure)
      : isSlow
        ? reading.waiting("Waiting for the server…")
        : hint;
  show(readingBox, content);
  // Plans of what the fields said before must not stay under what they say now.
  if (!answer || answer.mistake) for (const panel of panels) panel.clear();
}

function showPlans() {
  const counts = panels.map(({ planning }) => planning.answer?.plan.executed_multiply_adds ?? 0);
  const notation = notationFor(Math.max(...counts));
  for (const panel of panels) panel.draw(notation);
  showVerdict(panels, notation);
}

function openAddress() {
  const view = viewInAddress();
  for (const [name, value] of Object.entries(view)) {
    const field = form.elements[name];
    // A value that a menu lacks is offered too, so that the server can say what is wrong with it.
    if (field.options && ![...field.options].some((option) => option.value === value)) {
      field.append(element("option", { value }, value));
    }
    field.value = value;
  }
  options.open = wide.matches || OPTIONS.some((name) => view[name] !== BLANK[name]);
  refresh();
  keepEntry();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  reading.expire();
  // Enter on one side must not start the other side's long search afresh.
  const side = document.activeElement.closest(".panel")?.id;
  for (const panel of panels) if (!side || side === panel.side) panel.planning.expire();
  refresh();
  keepEntry();
});
document.addEventListener("keydown", (event) => {
  const isPlainEnter = event.key === "Enter" && !event.shiftKey && !event.isComposing;
  if (!isPlainEnter || !event.target.matches("input, textarea")) return;
  event.preventDefault();
  form.requestSubmit();
});
document.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(refresh, TYPING_MILLISECONDS);
});
addEventListener("popstate", openAddress);
wide.addEventListener("change", () => (options.open ||= wide.matches));
document.getElementById("examples").append(...links.map(([link]) => link));
timeOnRequest(panels);
openAddress();
