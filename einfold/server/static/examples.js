// Each example gives the fields in which it differs from `BLANK`.

export const EXAMPLES = {
  "Matrix chain": { equation: "ab,bc,cd,de->ae", shapes: "a=2000 b=30 c=2000 d=30 e=8" },
  "Diagonal and broadcast": {
    equation: "bij,jkk,bkl,lm,mn,n->bi",
    shapes: "32x512x256 256x128x128 1x128x512 512x512 512x64 1",
  },
  "Four-index transform": {
    equation: "pi,qj,rk,sl,pqrs->ijkl",
    shapes: "p=60 q=60 r=60 s=60 i=10 j=50 k=10 l=50",
  },
  "Linear attention": {
    equation: "...qd,...kd,...kv->...qv",
    shapes: "2x4x2048x64 2x4x2048x64 2x4x2048x64",
    dtype: "float32",
  },
  "Sliced to fit": {
    equation: "ab,ac,ad,bc,bd,cd->",
    shapes: "a=200 b=200 c=200 d=200",
    right: "auto",
    "right-limit": "512KiB",
  },
  "Separable blur": {
    equation: "[y+i-6][x+j-6],i,j->yx",
    shapes: "y=1080 x=1920 i=13 j=13",
    boundary: "clamp",
    right: "(1, 2), (0, 1)",
  },
  "Shortest paths": {
    equation: "a,ab,bc,cd->d",
    shapes: "a=500 b=500 c=500 d=500",
    semiring: "min-plus",
    right: "(1, 2), (1, 2), (0, 1)",
  },
  "Sparse graph layer": {
    equation: "ij,jk,kl->il",
    shapes: "i=50000 j=50000 k=128 l=16",
    entries: "ij=2,000,000",
  },
  Lattice: { ...lattice(5, 6, 8), right: "greedy" },
};

export const BLANK = {
  equation: "",
  shapes: "",
  dtype: "float64",
  semiring: "sum-product",
  boundary: "zero",
  sizes: "",
  entries: "",
  left: "auto",
  "left-minimize": "time",
  "left-limit": "",
  right: "left-to-right",
  "right-minimize": "time",
  "right-limit": "",
};

/** A grid of tensors, each of which shares a label of this size with each of its neighbours. */
function lattice(rows, columns, size) {
  const letters = [..."abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"];
  const terms = Array(rows * columns).fill("");
  const join = (...sites) => {
    const label = letters.shift();
    for (const site of sites) terms[site] += label;
  };
  for (const site of terms.keys()) {
    if ((site + 1) % columns) join(site, site + 1);
    if (site + columns < terms.length) join(site, site + columns);
  }
  const shapes = terms.map((term) => Array(term.length).fill(size).join("x"));
  return { equation: `${terms.join(",")}->`, shapes: shapes.join(" ") };
}
