"""Convolutions, filters and semiring products, each as einfold and its peers write it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Operation(NamedTuple):
    name: str
    equation: str
    shapes: list[tuple[int, ...]]
    options: dict[str, Any]
    peers: dict[str, Callable[..., Any]]
    dtype: str = "float32"


def operations(xp: Any, ndimage: Any, scale: int) -> Iterator[Operation]:
    """`scale` multiplies each batch, and its root each side of an image or a matrix."""
    yield from _semirings(xp, int(scale**0.5))
    yield from _filters(ndimage, int(scale**0.5))
    yield from _layers(scale)


def _semirings(xp: Any, stretch: int) -> Iterator[Operation]:
    def log_product(a: Any, b: Any) -> Any:
        terms = a[:, :, None] + b
        largest = terms.max(1)
        terms -= largest[:, None]
        return xp.log(xp.exp(terms, out=terms).sum(1)) + largest

    side = 256 * stretch
    for dtype in ("float32", "float64"):
        for semiring, by_arrays, by_torch in (
            ("max-plus", lambda a, b: (a[:, :, None] + b).max(1), "amax"),
            ("log", log_product, "logsumexp"),
        ):
            peers = {
                xp.__name__: by_arrays,
                "torch": lambda a, b, name=by_torch: getattr(a[:, :, None] + b, name)(1),
            }
            name = f"{semiring} product, {side}³, {dtype}"
            yield Operation(
                name, "ij,jk->ik", [(side, side)] * 2, {"semiring": semiring}, peers, dtype
            )


def _filters(ndimage: Any, stretch: int) -> Iterator[Operation]:
    import torch.nn.functional as nn

    def by_scipy(mode: str) -> Callable[..., Any]:
        def blur(image: Any, *taps: Any) -> Any:
            for axis, weights in enumerate(taps):
                image = ndimage.correlate1d(image, weights, axis, mode=mode)
            return image

        return blur

    def by_opencv(image: Any, down: Any, across: Any) -> Any:
        import cv2

        return cv2.sepFilter2D(image, -1, across, down, borderType=cv2.BORDER_REPLICATE)

    side = 2048 * stretch
    for radius in (2, 12):
        yield Operation(
            f"blur, {side}², {2 * radius + 1} taps",
            f"[y+i-{radius}][x+j-{radius}],i,j->yx",
            [(side, side), *[(2 * radius + 1,)] * 2],
            {"sizes": {"y": side, "x": side}, "boundary": "clamp"},
            {"scipy": by_scipy("nearest"), "opencv": by_opencv},
        )

    def normalized(image: Any, *taps: Any) -> Any:
        blur = by_scipy("constant")
        return blur(image, *taps) / blur(image * 0 + 1, *taps)

    yield Operation(
        f"blur, {side}², 13 taps, normalized",
        "[y+i-6][x+j-6],i,j->yx",
        [(side, side), (13,), (13,)],
        {"sizes": {"y": side, "x": side}, "boundary": "normalize"},
        {"scipy": normalized},
    )
    edge = 128 * stretch
    yield Operation(
        f"blur, {edge}³, 9 taps",
        "[z+h-4][y+i-4][x+j-4],h,i,j->zyx",
        [(edge,) * 3, *[(9,)] * 3],
        {"sizes": dict.fromkeys("zyx", edge)},
        {"scipy": by_scipy("constant")},
    )

    def resized(image: Any, down: Any, across: Any) -> Any:
        for weights in (down, across):
            phases = nn.conv1d(
                nn.pad(image.T[:, None], (2, 3), "replicate"), weights[:, None], stride=2
            )
            image = phases.transpose(1, 2).flatten(1)
        return image

    yield Operation(
        f"resize by 3/2, {side // 2}²",
        "[2*y+i-2][2*x+j-2],pi,qj->[3*y+p][3*x+q]",
        [(side // 2,) * 2, (3, 7), (3, 7)],
        {"sizes": {"y": side // 4, "x": side // 4}, "boundary": "clamp"},
        {"torch": resized},
    )


def _layers(scale: int) -> Iterator[Operation]:
    import torch.nn.functional as nn

    batch = 8 * scale

    def convolution(inputs: int, outputs: int, side: int, taps: int, stride: int) -> Operation:
        pad = taps // 2
        return Operation(
            f"{taps}×{taps} layer, {inputs}→{outputs}, {side}²" + ", stride 2" * (stride == 2),
            f"bc[{stride}*y+i-{pad}][{stride}*x+j-{pad}],ocij->boyx",
            [(batch, inputs, side, side), (outputs, inputs, taps, taps)],
            {"sizes": dict.fromkeys("yx", side // stride)},
            {"torch": lambda x, w: nn.conv2d(x, w, stride=stride, padding=pad)},
        )

    # ResNet's layers.
    for layer in (
        (3, 64, 224, 7, 2),
        (64, 64, 56, 3, 1),
        (64, 128, 56, 3, 2),
        (256, 256, 14, 3, 1),
        (512, 512, 7, 3, 1),
    ):
        yield convolution(*layer)
    same = {"sizes": {"y": 56, "x": 56}}
    yield Operation(
        "depthwise 3×3, 128, 56²",
        "bc[y+i-1][x+j-1],cij->bcyx",
        [(batch, 128, 56, 56), (128, 3, 3)],
        same,
        {"torch": lambda x, w: nn.conv2d(x, w[:, None], padding=1, groups=128)},
    )
    yield Operation(
        "grouped 3×3, 8×16, 56²",
        "bgc[y+i-1][x+j-1],gocij->bgoyx",
        [(batch, 8, 16, 56, 56), (8, 16, 16, 3, 3)],
        same,
        {"torch": lambda x, w: nn.conv2d(x.flatten(1, 2), w.flatten(0, 1), padding=1, groups=8)},
    )
    yield Operation(
        "dilated 1-D, 64→64, 4096",
        "bc[x+4*k-8],ock->box",
        [(batch, 64, 4096), (64, 64, 5)],
        {"sizes": {"x": 4096}},
        {"torch": lambda x, w: nn.conv1d(x, w, padding=8, dilation=4)},
    )
    yield Operation(
        "3×3×3 layer, 16→32, 24³",
        "bc[z+h-1][y+i-1][x+j-1],ochij->bozyx",
        [(batch, 16, 24, 24, 24), (32, 16, 3, 3, 3)],
        {"sizes": dict.fromkeys("zyx", 24)},
        {"torch": lambda x, w: nn.conv3d(x, w, padding=1)},
    )
    yield Operation(
        "transposed 4×4, 128→64, 28², stride 2",
        "bcyx,coij->bo[2*y+i-1][2*x+j-1]",
        [(batch, 128, 28, 28), (128, 64, 4, 4)],
        {"sizes": {"2*y+i-1": 56, "2*x+j-1": 56}},
        {"torch": lambda x, w: nn.conv_transpose2d(x, w, stride=2, padding=1)},
    )
    yield Operation(
        "max pool 3×3, 64, 112², stride 2",
        "bc[2*y+i-1][2*x+j-1]->bcyx",
        [(batch, 64, 112, 112)],
        {"sizes": {"y": 56, "x": 56, "i": 3, "j": 3}, "semiring": "max-plus"},
        {"torch": lambda x: nn.max_pool2d(x, 3, 2, 1)},
    )
    yield Operation(
        "average pool 2×2, 64, 112²",
        "bc[2*y+i][2*x+j],ij->bcyx",
        [(batch, 64, 112, 112), (2, 2)],
        {},
        {"torch": lambda x, w: nn.conv2d(x, w.expand(64, 1, 2, 2), stride=2, groups=64)},
    )

    def by_cp(x: Any, inward: Any, down: Any, across: Any, outward: Any) -> Any:
        x = nn.conv2d(x, inward[:, :, None, None])
        x = nn.conv2d(x, down[:, None, :, None], padding=(2, 0), groups=len(down))
        x = nn.conv2d(x, across[:, None, None, :], padding=(0, 2), groups=len(down))
        return nn.conv2d(x, outward[:, :, None, None])

    yield Operation(
        "CP-factorised 5×5, 128→128, rank 64, 56²",
        "bc[y+i-2][x+j-2],rc,ri,rj,or->boyx",
        [(batch, 128, 56, 56), (64, 128), (64, 5), (64, 5), (128, 64)],
        same,
        {"torch": by_cp},
    )

    def by_tucker(x: Any, inward: Any, core: Any, outward: Any) -> Any:
        x = nn.conv2d(nn.conv2d(x, inward[:, :, None, None]), core, padding=1)
        return nn.conv2d(x, outward[:, :, None, None])

    yield Operation(
        "Tucker-factorised 3×3, 128→128, rank 32, 56²",
        "bc[y+i-1][x+j-1],rc,srij,os->boyx",
        [(batch, 128, 56, 56), (32, 128), (32, 32, 3, 3), (128, 32)],
        same,
        {"torch": by_tucker},
    )
    yield Operation(
        "depthwise-separable 3×3, 128→128, 56²",
        "bc[y+i-1][x+j-1],cij,oc->boyx",
        [(batch, 128, 56, 56), (128, 3, 3), (128, 128)],
        same,
        {
            "torch": lambda x, w, mix: nn.conv2d(
                nn.conv2d(x, w[:, None], padding=1, groups=128), mix[:, :, None, None]
            )
        },
    )
