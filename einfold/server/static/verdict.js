// The two plans compared, and the button that times them.

import { bar, element, show } from "./dom.js";
import { duration, times } from "./format.js";
import { problem, STOPPED } from "./question.js";

// Estimates are too rough, and timings too noisy, to tell times apart that are closer than this.
const ALIKE = { estimated: 1.25, measured: 1.1 };
const SAME_WORK = 1.005;

const [section, sentence, summary, status, start] = [
  "",
  " .sentence",
  " .summary",
  " .status",
  " .time",
].map((selector) => document.querySelector(`#verdict${selector}`));

export function timeOnRequest(panels) {
  start.addEventListener("click", async () => {
    for (const { timing } of panels) timing.forget();
    // One after the other, so that they do not share the cores.
    for (const panel of panels) {
      await panel.time();
      if (panels.some(({ planning }) => planning.isPending)) return;
      if (panel.timing.failure === STOPPED) return;
    }
  });
}

export function showVerdict(panels, notation) {
  const planned = panels.filter(({ planning }) => planning.answer);
  const running = panels.find(({ timing }) => timing.isPending);
  const isWaiting = panels.some(({ planning }) => planning.isPending && !planning.isSlow);
  start.disabled = isWaiting || !planned.length || Boolean(running);
  section.ariaBusy = isWaiting;
  show(status, running?.timing.waiting(`Running plan ${running.letter}…`), panels.map(refusal));
  if (isWaiting) return;
  const most = Math.max(...planned.map(workOf));
  show(
    summary,
    planned.map((panel) => summarise(panel, most, notation)),
  );
  show(
    sentence,
    planned.length === 2
      ? compare(planned)
      : quiet("Once there are two plans, they are compared here."),
  );
}

function compare(panels) {
  const [less, more] = panels.toSorted((a, b) => workOf(a) - workOf(b));
  const ratio = workOf(more) / workOf(less);
  const work =
    workOf(more) === Infinity
      ? [name(more), " does too many multiply-adds to count."]
      : !(ratio > 1)
        ? "Both plans do the same number of multiply-adds."
        : ratio < SAME_WORK
          ? "Both plans do nearly the same number of multiply-adds."
          : [
              name(more),
              " does ",
              element("b", {}, times(ratio)),
              " the multiply-adds of ",
              name(less),
              ".",
            ];
  return [
    element("span", { class: "comparison" }, work),
    " ",
    quiet(compareTimes(panels, ratio >= SAME_WORK && more)),
  ];
}

/** `subject` is the plan that the sentence before was about, if any. */
function compareTimes(panels, subject) {
  const kind = panels.every(({ timing }) => timing.answer) ? "measured" : "estimated";
  const seconds = panels.map(({ timing, planning }) =>
    kind === "measured" ? timing.answer.seconds : planning.answer.estimate?.seconds,
  );
  const ratio = Math.max(...seconds) / Math.min(...seconds);
  if (!ratio || panels.some((panel) => workOf(panel) === Infinity)) return null;
  const verb = kind === "measured" ? "took" : "should take";
  if (ratio < ALIKE[kind]) return `They ${verb} about as long as each other.`;
  const slower = panels[seconds[0] > seconds[1] ? 0 : 1];
  const who = slower === subject ? "It" : `Plan ${slower.letter}`;
  const about = kind === "measured" ? "" : "about ";
  return `${who} ${verb} ${about}${times(Number(ratio.toPrecision(2)))} as long.`;
}

/** A line for each plan, for screens on which the two are not side by side. */
function summarise(panel, most, notation) {
  const [measured, estimate] = [panel.timing.answer, panel.planning.answer.estimate];
  const time = measured
    ? duration(measured.seconds)
    : estimate && `≈ ${duration(estimate.seconds)}`;
  return element(
    "div",
    { class: panel.side },
    element("span", { class: "letter" }, panel.letter),
    element("span", {}, notation(workOf(panel))),
    bar(workOf(panel) / most),
    element("span", {}, time),
  );
}

function refusal({ letter, timing: { failure } }) {
  return failure && problem({ title: `Plan ${letter} was not timed`, message: failure.message });
}

function workOf({ planning }) {
  return planning.answer.plan.executed_multiply_adds;
}

function name({ side, letter }) {
  return element("b", { class: `name ${side}` }, `Plan ${letter}`);
}

function quiet(text) {
  return element("span", { class: "quiet" }, text);
}
