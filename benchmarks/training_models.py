"""Whole models for `benchmarks.training`. They call `torch.einsum`, or what is put in its place."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

Einsum = Callable[..., Any]
_WORDS = 256


def _weight(*shape: int, fan_in: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) / fan_in**0.5)


class Attention(nn.Module):
    """A block of a decoder, with every product written as an einsum."""

    def __init__(self, einsum: Einsum, width: int) -> None:
        super().__init__()
        heads, self.einsum = width // 64, einsum
        self.projections = nn.ParameterList(_weight(width, heads, 64, fan_in=width) for _ in "qkv")
        self.merge = _weight(heads, 64, width, fan_in=width)
        self.up = _weight(width, 4 * width, fan_in=width)
        self.down = _weight(4 * width, width, fan_in=4 * width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x: Any) -> Any:
        einsum, normed, length = self.einsum, self.norms[0](x), x.shape[1]
        q, k, v = (einsum("bsd,dhk->bshk", normed, weight) for weight in self.projections)
        future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        scores = einsum("bqhk,bshk->bhqs", q / 8, k).masked_fill(future, -torch.inf)
        attended = einsum("bhqs,bshk->bqhk", scores.softmax(-1), v)
        x = x + einsum("bshk,hkd->bsd", attended, self.merge)
        hidden = functional.gelu(einsum("bsd,df->bsf", self.norms[1](x), self.up))
        return x + einsum("bsf,fd->bsd", hidden, self.down)


class TensorTrain(nn.Module):
    """A residual layer whose weight is a tensor train of three cores."""

    def __init__(self, einsum: Einsum, width: int, rank: int = 8) -> None:
        super().__init__()
        self.einsum, self.side = einsum, (side := round(width ** (1 / 3)))
        self.first = _weight(side, side, rank, fan_in=side)
        self.middle = _weight(rank, side, side, rank, fan_in=rank * side)
        self.last = _weight(rank, side, side, fan_in=rank * side)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Any) -> Any:
        cube = self.norm(x).unflatten(-1, (self.side,) * 3)
        mixed = self.einsum("btijk,iar,rjcs,skd->btacd", cube, self.first, self.middle, self.last)
        return x + functional.gelu(mixed.flatten(-3))


class LanguageModel(nn.Module):
    """It gives the loss of predicting each next token."""

    def __init__(self, block: Any, einsum: Einsum, width: int, depth: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(_WORDS, width), nn.Linear(width, _WORDS)
        self.blocks = nn.Sequential(*(block(einsum, width) for _ in range(depth)))

    def forward(self, tokens: Any) -> Any:
        logits = self.head(self.blocks(self.embedding(tokens)))
        return functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


class XLNet(nn.Module):
    """The published architecture from `transformers`, with random weights. Its code cannot be given
    another einsum, so the benchmark uses `install()`."""

    def __init__(self, _: Einsum, width: int, depth: int) -> None:
        from transformers import XLNetConfig, XLNetLMHeadModel

        super().__init__()
        sizes = {"d_model": width, "n_head": width // 64, "d_inner": 4 * width, "n_layer": depth}
        self.model = XLNetLMHeadModel(XLNetConfig(vocab_size=_WORDS, dropout=0.0, **sizes))

    def forward(self, tokens: Any) -> Any:
        return self.model(tokens, labels=tokens.roll(-1, 1), use_mems=False).loss


class Scale(NamedTuple):
    width: int
    depth: int
    batch: int
    lengths: range


class Model(NamedTuple):
    build: Callable[[Einsum, int, int], nn.Module]
    cpu: Scale
    cuda: Scale


MODELS = {
    "transformer": Model(
        lambda *given: LanguageModel(Attention, *given),
        Scale(256, 2, 8, range(40, 136, 12)),
        Scale(512, 2, 16, range(130, 514, 12)),
    ),
    "tensor train": Model(
        lambda *given: LanguageModel(TensorTrain, *given),
        Scale(512, 2, 8, range(40, 136, 12)),
        Scale(4096, 2, 8, range(66, 258, 6)),
    ),
    "XLNet": Model(
        XLNet, Scale(256, 2, 8, range(40, 136, 12)), Scale(768, 4, 16, range(130, 514, 12))
    ),
}


def batches(scale: Scale, device: str) -> list[Any]:
    """One batch of each length, in random order. Each row counts upwards, which can be learnt."""
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(scale.lengths), generator=generator).tolist()
    starts = torch.randint(_WORDS, (len(order), scale.batch, 1), generator=generator)
    return [((starts[n] + torch.arange(scale.lengths[n])) % _WORDS).to(device) for n in order]
