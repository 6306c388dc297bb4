// The form, the address that shares it, and the requests for plans.

import { element } from "./dom.js";
import { readShapes, readSizes, readStrategy, sizesInGroups } from "./read.js";
import { showComparison, showPlan } from "./view.js";

const TYPING_MILLISECONDS = 300;
const EXAMPLES = {
  "Diagonal and broadcast": {
    equation: "bij,jkk,bkl,lm,mn,n->bi",
    shapes: "32x512x256 256x128x128 1x128x512 512x512 512x64 1",
  },
  "Matrix chain": { equation: "ab,bc,cd,de->ae", shapes: "a=2000 b=30 c=2000 d=30 e=8" },
  "Four-index transform": {
    equation: "pi,qj,rk,sl,pqrs->ijkl",
    shapes: "p=60 q=60 r=60 s=60 i=10 j=50 k=10 l=50",
  },
  "Linear attention": {
    equation: "b[query]d,b[key]d,b[key]v->b[query]v",
    shapes: "b=16 query=4096 key=4096 d=64 v=64",
    dtype: "float32",
  },
  "Sliced to fit": {
    equation: "ab,ac,ad,bc,bd,cd->",
    shapes: "a=1000 b=1000 c=1000 d=1000",
    right: "auto",
    "right-limit": "16MiB",
  },
  "Separable blur": {
    equation: "[y+i-6][x+j-6],i,j->yx",
    shapes: "1080x1920 13 13",
    sizes: "y=1080 x=1920",
    boundary: "clamp",
    right: "(1, 2), (0, 1)",
  },
  "Shortest paths": {
    equation: "a,ab,bc,cd->d",
    shapes: "a=500 b=500 c=500 d=500",
    semiring: "min-plus",
    right: "(1, 2), (1, 2), (0, 1)",
  },
};
const DEFAULTS = {
  ...Object.values(EXAMPLES)[0],
  dtype: "float64",
  semiring: "sum-product",
  boundary: "zero",
  sizes: "",
  left: "auto",
  right: "left-to-right",
  "left-minimize": "time",
  "right-minimize": "time",
  "left-limit": "",
  "right-limit": "",
};

const form = document.getElementById("query");
const mistake = document.getElementById("mistake");
const token = document.querySelector("#token input");
const panels = ["left", "right"].map((side) => {
  const section = document.getElementById(side);
  section.append(document.getElementById("panel").content.cloneNode(true));
  section.querySelector(".strategy").name = side;
  section.querySelector(".minimize").name = `${side}-minimize`;
  section.querySelector(".limit").name = `${side}-limit`;
  for (const button of section.querySelectorAll(".names button")) {
    button.addEventListener("click", () => {
      form.elements[side].value = button.textContent;
      refresh();
    });
  }
  return { side, body: section.querySelector(".plan"), asked: null, plan: null, request: null };
});

// The view is kept after the "#", which has no limit on its length and never reaches a log.
function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  for (const [name, value] of Object.entries(DEFAULTS)) {
    form.elements[name].value = given.get(name) ?? value;
  }
  refresh();
}

function refresh() {
  const fields = Object.fromEntries(new FormData(form));
  history.replaceState(null, "", `#${new URLSearchParams(fields)}`);
  mistake.hidden = true;
  let shapes, sizes;
  try {
    shapes = readShapes(fields.shapes, fields.equation);
    const inGroups = sizesInGroups(fields.shapes, fields.equation);
    sizes = Object.fromEntries([...inGroups, ...readSizes(fields.sizes)]);
  } catch (error) {
    mistake.textContent = error.message;
    mistake.hidden = false;
    panels.forEach(clear);
    return;
  }
  for (const panel of panels) {
    const request = {
      equation: fields.equation,
      shapes,
      dtypes: fields.dtype,
      semiring: fields.semiring,
      boundary: fields.boundary,
      sizes,
      optimize: readStrategy(fields[panel.side]),
      minimize: fields[`${panel.side}-minimize`],
      memory_limit: fields[`${panel.side}-limit`].trim() || undefined,
    };
    load(panel, JSON.stringify(request));
  }
}

function clear(panel) {
  panel.request?.abort();
  panel.asked = panel.plan = null;
  panel.body.replaceChildren();
  panel.body.ariaBusy = "false";
}

async function load(panel, body) {
  if (panel.asked === body) return;
  panel.request?.abort();
  const { signal } = (panel.request = new AbortController());
  panel.asked = body;
  panel.plan = null;
  panel.body.ariaBusy = "true";
  try {
    panel.plan = await fetchPlan(body, signal);
    showPlan(panel.body, panel.plan);
  } catch (error) {
    if (signal.aborted) return;
    panel.asked = null;
    panel.body.replaceChildren(element("pre", { class: "problem", role: "alert" }, error.message));
  }
  panel.body.ariaBusy = "false";
  panels.forEach((each, at) => showComparison(each.body, each.plan, panels[1 - at].plan));
}

async function fetchPlan(body, signal) {
  const headers = { "content-type": "application/json" };
  if (token.value) headers.authorization = `Bearer ${token.value.trim()}`;
  const response = await fetch("v1/plan", { method: "POST", headers, body, signal });
  if (response.status === 401) {
    token.parentElement.hidden = false;
    throw new Error("This server needs a token. Type yours above; it is not put in the address.");
  }
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.detail);
  return reply;
}

for (const [name, fields] of Object.entries(EXAMPLES)) {
  const link = element("a", { href: `#${new URLSearchParams(fields)}` }, name);
  document.getElementById("examples").append(link);
}
let timer;
document.addEventListener("input", () => {
  sessionStorage.setItem("token", token.value);
  clearTimeout(timer);
  timer = setTimeout(refresh, TYPING_MILLISECONDS);
});
form.addEventListener("submit", (event) => event.preventDefault());
window.addEventListener("hashchange", readAddress);
token.value = sessionStorage.getItem("token") ?? "";
token.parentElement.hidden = !token.value;
readAddress();
