"""Prints the levels of HIGGS4, HIGGS3 and HIGGS2 for types.c, with their errors on Gaussian weights.

A block of 64 picks its step, and each 4 weights their sign, so the best table is not Lloyd's symmetric one:
its negative should fall between its own levels. Lloyd's iteration runs with that search inside it, and the
result is then made whole numbers. Released tables never change; this records where they came from. Needs
numpy.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

LARGEST_LEVEL = 31  # so that sums of products with bytes stay within 16 bits for longer
N_BLOCKS = 1024
STEPS = np.exp(np.linspace(-0.16, 0.16, 17))  # relative to the block's RMS


def quantize(blocks: Floats, levels: Floats) -> tuple[NDArray[np.intp], Floats]:
    """Each weight's code and each quad's signed step, for blocks of [block, quad, 4]."""
    rms = np.sqrt((blocks**2).mean(axis=(1, 2), keepdims=True))
    steps = np.multiply.outer(np.outer(STEPS, [1, -1]), rms)  # [step, sign, block, 1, 1]
    borders = (levels[1:] + levels[:-1]) / 2
    nearest = levels[np.searchsorted(borders, np.arange(-2047.5, 2048) / 256)]
    rounded = nearest[(blocks * (256 / steps) + 2048).astype(np.intp)]
    errors = ((blocks - steps * rounded) ** 2).sum(axis=-1)  # [step, sign, block, quad]
    best, each = errors.min(axis=1).sum(axis=-1).argmin(axis=0), np.arange(len(blocks))
    signs = 1 - 2 * errors[best, :, each].argmin(axis=1)
    chosen = steps[best, 0, each] * signs[..., None]
    return np.searchsorted(borders, blocks / chosen), chosen


def mean_error(blocks: Floats, levels: Floats) -> float:
    codes, steps = quantize(blocks, levels)
    return float(((blocks - steps * levels[codes]) ** 2).mean() / (blocks**2).mean())


def train(bits: int, random: np.random.Generator) -> Floats:
    ramp = (np.arange(2**bits) + 0.25) / 2**bits * 2 - 1
    levels = ramp * (1.4 + 0.15 * bits) * (1 + 0.3 * ramp**2)
    for stride in np.linspace(1.8, 0.3, 40):  # long ones converge sooner, and short ones average the noise
        blocks = random.standard_normal((N_BLOCKS // 4, 16, 4))
        codes, steps = quantize(blocks, levels)
        pulls = np.bincount(codes.ravel(), (blocks * steps).ravel())
        masses = np.bincount(codes.ravel(), np.broadcast_to(steps**2, blocks.shape).ravel())
        levels += stride * (pulls / masses - levels)
    return levels


def make_whole(levels: Floats, blocks: Floats) -> tuple[Floats, float]:
    """The best rounding over a range of units, and that unit."""

    def rounded(unit: float) -> Floats:
        return np.clip(np.round(levels / unit), -LARGEST_LEVEL, LARGEST_LEVEL)

    units = np.abs(levels).max() / LARGEST_LEVEL / np.linspace(0.6, 1.4, 81)
    unit = float(min(units, key=lambda unit: mean_error(blocks, rounded(unit) * unit)))
    return rounded(unit), unit


def main() -> None:
    random = np.random.default_rng(0)
    for bits in (4, 3, 2):
        levels = train(bits, random)
        whole, unit = make_whole(levels, random.standard_normal((N_BLOCKS // 2, 16, 4)))
        unseen = random.standard_normal((2 * N_BLOCKS, 16, 4))
        print(
            f"HIGGS{bits}: {whole.astype(int).tolist()}, in units of {unit:.4f} RMS;",
            f"error {mean_error(unseen, whole * unit):.5f}, before rounding {mean_error(unseen, levels):.5f}",
        )


if __name__ == "__main__":
    main()
