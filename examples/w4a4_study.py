#!/usr/bin/env python3
"""Compares ways to multiply 4-bit weights by 4-bit activations, simulated in PyTorch, and prints a table.

Only the layers' products are rounded, and weights to the nearest level. The sizes of their inputs come from
one text. The KL divergence from the unrounded model is measured on another. Needs torch and transformers.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

BLOCK = 64  # columns under one integer step; rows are a multiple of it
WHOLE_ROW = 1 << 30
SIGNS = torch.randint(2, (256,), generator=torch.Generator().manual_seed(1)) * 2.0 - 1

Transform = Callable[[Tensor], Tensor]


# ---- Rounding, along the last dimension ----


def in_groups(x: Tensor, width: int, transform: Transform) -> Tensor:
    """The last group may be shorter."""
    n_whole = x.shape[-1] // width * width
    whole, rest = x[..., :n_whole], x[..., n_whole:]
    if n_whole:
        whole = transform(whole.unflatten(-1, (-1, width))).flatten(-2)
    return torch.cat([whole, transform(rest)], -1) if rest.numel() else whole


def to_grid(x: Tensor, step: Tensor, low: int, high: int) -> Tensor:
    return (x / torch.where(step == 0, 1, step)).round_().clamp_(low, high).mul_(step)


def symmetric(x: Tensor, high: int) -> Tensor:
    return to_grid(x, x.abs().amax(-1, keepdim=True) / high, -high, high)


def extreme(x: Tensor) -> Tensor:
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    return torch.where(high > -low, high, low)


def all_levels(x: Tensor, clip: float = 1) -> Tensor:
    """4 bits, with the value of largest magnitude at -8. In groups of 32 this is Q4_0."""
    return to_grid(x, extreme(x) * (clip / -8), -8, 7)


def with_steps(x: Tensor) -> Tensor:
    """As W4A4 stores weights: 4 bits, a signed integer step for each block, and one float scale."""
    blocks = x.unflatten(-1, (-1, BLOCK))
    ideal = extreme(blocks) / -8
    scale = ideal.abs().amax(-2, keepdim=True).clamp_min(1e-30) / 15
    steps = (ideal / scale).round()
    return to_grid(blocks, torch.where(steps == 0, 1, steps) * scale, -8, 7).flatten(-2)


eight_bits = partial(symmetric, high=127)
fifteen_levels = partial(symmetric, high=7)


# ---- Rotating and mapping ----


@cache
def hadamard(n: int) -> Tensor:
    if n == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1], [1, -1]]) / 2**0.5, hadamard(n // 2))


def rotate(x: Tensor, span: int) -> Tensor:
    def rotate_span(part: Tensor) -> Tensor:
        n = part.shape[-1]
        return in_groups(part, n & -n, rotate_span) if n & (n - 1) else (part * SIGNS[:n]) @ hadamard(n)

    return in_groups(x, span, rotate_span)


def smoothing_factors(squares: Tensor) -> Tensor:
    """As tools/common/convert/outliers.c chooses them."""
    return (squares / squares[squares > 0].median()).clamp(2**-4, 2**20).rsqrt().sqrt()


# ---- The schemes ----


@dataclass
class Product:
    weights: Tensor
    prepare: Transform
    # For each output:
    n_bits: float
    n_multiplies: int
    n_4_bit_multiplies: int


@dataclass
class Q4:
    """Q4_0 weights, and activations with a scale for each 32."""

    rounding: Transform

    def product(self, weights: Tensor, _squares: Tensor) -> Product:
        n = weights.shape[1]
        prepare = partial(in_groups, width=32, transform=self.rounding)
        return Product(
            in_groups(weights, 32, all_levels), prepare, 4.5 * n, n, n * (self.rounding != eight_bits)
        )


class Outliers(Enum):
    """What becomes of the columns with the largest inputs."""

    NOTHING = auto()
    QUIK = auto()  # their weights and activations stay floats
    COMET = auto()  # their activations get 8 bits
    ARCQUANT = auto()  # what rounding took from their activations is rounded too, and multiplied again


@dataclass
class Rotated:
    """By default, W4A4 as infer has it."""

    outliers: Outliers = Outliers.COMET
    n_outliers: int = 0  # 0: a quarter of the columns, in whole groups of 128
    sorts: bool = True
    smooths: bool = True
    span: int = 128
    scale_width: int = 128
    rounding: Transform = all_levels

    def round(self, x: Tensor) -> Tensor:
        return in_groups(x, self.scale_width, self.rounding)

    def round_outliers(self, x: Tensor) -> Tensor:
        if self.outliers is Outliers.COMET:
            return in_groups(x, self.scale_width, eight_bits)
        if self.outliers is Outliers.ARCQUANT:
            rounded = self.round(x)
            return rounded + self.round(x - rounded)
        return x

    def product(self, weights: Tensor, squares: Tensor) -> Product:
        n = len(squares)
        n_first = 0 if self.outliers is Outliers.NOTHING else self.n_outliers or n // 4 // 128 * 128
        n_floats = n_first * (self.outliers is Outliers.QUIK)
        n_added = n_first * (self.outliers is Outliers.ARCQUANT)
        sources = squares.argsort(descending=True, stable=True) if self.sorts else torch.arange(n)
        factors = smoothing_factors(squares)[sources] if self.smooths else torch.ones(n)

        def turn(x: Tensor) -> tuple[Tensor, Tensor]:
            if n_first % 128:  # spans start again after the outliers
                return rotate(x[..., :n_first], self.span), rotate(x[..., n_first:], self.span)
            x = rotate(x, self.span)
            return x[..., :n_first], x[..., n_first:]

        def prepare(x: Tensor) -> Tensor:
            first, rest = turn(x[..., sources] * factors)
            return torch.cat([self.round_outliers(first), self.round(rest)], -1)

        stored = torch.cat(turn(weights[:, sources] / factors), -1)
        stored[:, n_floats:] = with_steps(stored[:, n_floats:])
        n_bits = 16 * n_floats + 4.125 * (n - n_floats) + 32
        n_4_bit = 0 if self.rounding is eight_bits else n - n_first + 2 * n_added
        return Product(stored, prepare, n_bits, n + n_added, n_4_bit)


NAIVE, GOAL = "Q4_0, 4-bit activations (naive)", "Q4_0, 8-bit activations"
SCHEMES: dict[str, Q4 | Rotated] = {
    NAIVE: Q4(fifteen_levels),
    GOAL: Q4(eight_bits),
    "Rotation alone": Rotated(Outliers.NOTHING, sorts=False, smooths=False),
    "Rotation, sorted and smoothed": Rotated(Outliers.NOTHING),
    "QUIK": Rotated(Outliers.QUIK, smooths=False),
    "QUIK, smoothed": Rotated(Outliers.QUIK),
    "QUIK, smoothed, 64 columns": Rotated(Outliers.QUIK, n_outliers=64),
    "ARCQuant": Rotated(Outliers.ARCQUANT, smooths=False),
    "ARCQuant, smoothed": Rotated(Outliers.ARCQUANT),
    "COMET": Rotated(smooths=False),
    "COMET, smoothed (W4A4)": Rotated(),
    "W4A4 with 64 columns at 8 bits": Rotated(n_outliers=64),
    "W4A4 with a scale per 256": Rotated(scale_width=256),
    "W4A4 with a scale per token": Rotated(scale_width=WHOLE_ROW),
    "W4A4 with integer steps per 64": Rotated(scale_width=WHOLE_ROW, rounding=with_steps),
    "W4A4 with levels of ±7": Rotated(rounding=fifteen_levels),
    "W4A4 clipped at 0.92": Rotated(rounding=partial(all_levels, clip=0.92)),
    "W4A4 with spans of 256 across the 8-bit boundary": Rotated(span=256),
    "W4A4 with 8-bit activations throughout": Rotated(rounding=eight_bits),
}


# ---- Measuring ----


class Layer(nn.Module):  # type: ignore[misc]
    """Stands in for a linear layer. Without a product it is exact, and sums the squares of its inputs."""

    def __init__(self, linear: nn.Linear | Conv1D) -> None:
        super().__init__()
        self.weights = (linear.weight.T if isinstance(linear, Conv1D) else linear.weight).contiguous()
        self.bias = linear.bias
        self.squares = torch.zeros(self.weights.shape[1])
        self.product: Product | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.product:
            return nn.functional.linear(self.product.prepare(x), self.product.weights, self.bias)
        self.squares += x.square().flatten(0, -2).sum(0)
        return nn.functional.linear(x, self.weights, self.bias)


@dataclass
class Result:
    bits_per_weight: float
    multiplies: float  # over the unrounded model's
    share_at_4_bits: float
    kl: float


class Study:
    def __init__(self, folder: Path, arguments: argparse.Namespace) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.layers = []
        for name, module in list(self.model.base_model.named_modules()):
            if isinstance(module, (nn.Linear, Conv1D)):
                self.layers.append(Layer(module))
                self.model.base_model.set_submodule(name, self.layers[-1])
        self.model.base_model(self.sample(arguments.calib, arguments.chunks, arguments.length))
        self.squares = [layer.squares.clone() for layer in self.layers]
        self.chunks = self.sample(arguments.text, arguments.chunks, arguments.length)
        self.expected = [self.log_probabilities(chunk) for chunk in self.chunks]

    def sample(self, path: Path, n_chunks: int, length: int) -> Tensor:
        """Chunks from evenly spaced places in the text."""
        text = path.read_text(encoding="utf-8-sig")
        pieces = [text[i * len(text) // n_chunks :][: 16 * length] for i in range(n_chunks)]
        chunks = self.tokenizer(pieces, truncation=True, max_length=length).input_ids
        if any(len(chunk) < length for chunk in chunks):
            raise SystemExit(f"{path} is too short for {n_chunks} chunks of {length} tokens")
        return torch.tensor(chunks)

    def log_probabilities(self, chunk: Tensor) -> Tensor:
        return torch.log_softmax(self.model(chunk[None], use_cache=False).logits[0], -1)

    def measure(self, scheme: Q4 | Rotated) -> Result:
        n_weights = n_bits = n_multiplies = n_4_bit = 0.0
        for layer, squares in zip(self.layers, self.squares):
            layer.product = product = scheme.product(layer.weights, squares)
            n_rows = len(layer.weights)
            n_weights += layer.weights.numel()
            n_bits += n_rows * product.n_bits
            n_multiplies += n_rows * product.n_multiplies
            n_4_bit += n_rows * product.n_4_bit_multiplies
        kl = sum(
            (expected.exp() * (expected - self.log_probabilities(chunk))).sum().item()
            for chunk, expected in zip(self.chunks, self.expected)
        )
        return Result(
            n_bits / n_weights, n_multiplies / n_weights, n_4_bit / n_multiplies, kl / self.chunks.numel()
        )


def print_table(study: Study) -> None:
    results = {name: study.measure(SCHEMES[name]) for name in (NAIVE, GOAL)}
    naive, goal = results[NAIVE].kl, results[GOAL].kl
    print("| Scheme | Bits per weight | Multiplies | At 4 bits | KL | Won back |\n" + "|---" * 6 + "|")
    for name, scheme in SCHEMES.items():
        r = results.get(name) or study.measure(scheme)
        print(
            f"| {name} | {r.bits_per_weight:.2f} | {r.multiplies:.2f}x | {r.share_at_4_bits:.0%}"
            f" | {r.kl:.3f} | {(naive - r.kl) / (naive - goal):.0%} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a checkpoint's folder; rows must be a multiple of 64")
    parser.add_argument("calib", type=Path, help="the text for the sizes of inputs")
    parser.add_argument("text", type=Path, help="the text to score")
    parser.add_argument("--chunks", type=int, default=6, help="of each text")
    parser.add_argument("--length", type=int, default=256, help="tokens in a chunk, all of them scored")
    arguments = parser.parse_args()
    with torch.no_grad():
        print_table(Study(arguments.model, arguments))


if __name__ == "__main__":
    main()
