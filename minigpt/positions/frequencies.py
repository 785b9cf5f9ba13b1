"""The scalings that change RoPE's frequencies. Each is a pure function of `RopeParameters`.

A function's keyword-only arguments are the options that a user may set, as in `yarn:beta_fast=16`.
A pair is two of a head's dimensions that RoPE turns together. The first pair turns fastest.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from minigpt.support.errors import UserError

Frequencies = tuple[np.ndarray, float]  # radians per token for each pair; the amplitude of q and of k


@dataclass(frozen=True)
class RopeParameters:
    """All that a scaling knows about the model and the sequence."""

    dim: int  # d: how many of a head's dimensions are rotated
    theta: float  # θ: the base
    train_length: int  # L: the length that the unscaled model was trained at
    factor: float  # s: how many times L the model is stretched to
    length: int  # n: the length of the sequence at hand

    @property
    def omega(self) -> np.ndarray:
        """The unscaled frequencies, ωᵢ = θ^(−2i/d), as in rope.py."""
        return self.theta ** (-np.arange(0, self.dim, 2) / self.dim)


def unscaled(r: RopeParameters) -> Frequencies:
    return r.omega, 1.0


def linear(r: RopeParameters) -> Frequencies:
    """Position interpolation (Chen et al., arXiv 2306.15595): every pair turns s times slower."""
    return r.omega / r.factor, 1.0


def ntk(r: RopeParameters) -> Frequencies:
    """NTK-aware: a larger base keeps the fastest pair as it is and slows the slowest by s."""
    return unscaled(replace(r, theta=ntk_base(r)))


def ntk_base(r: RopeParameters) -> float:
    """θ · s^(d/(d−2))"""
    if r.dim == 2:  # the one pair turns at θ⁰, whatever the base
        return r.theta
    return r.theta * r.factor ** (r.dim / (r.dim - 2))


def dynamic(r: RopeParameters) -> Frequencies:
    """NTK-aware with a base that grows with the sequence. Up to L it changes nothing.

    Its factor is a constant. At 1, the slowest pair is slowed by n/L, as in the YaRN paper.
    """
    slowdown = r.factor * max(r.length, r.train_length) / r.train_length - (r.factor - 1)
    return ntk(replace(r, factor=slowdown))


def yarn(
    r: RopeParameters,
    *,
    beta_fast: float = 32,
    beta_slow: float = 1,
    amplitude: float | None = None,
    truncate: bool = True,
) -> Frequencies:
    """YaRN (Peng et al., arXiv 2309.00071): `ntk_by_parts` with sharper attention."""
    frequencies, _ = ntk_by_parts(r, beta_fast=beta_fast, beta_slow=beta_slow, truncate=truncate)
    return frequencies, amplitude or 0.1 * math.log(r.factor) + 1


def ntk_by_parts(
    r: RopeParameters, *, beta_fast: float = 32, beta_slow: float = 1, truncate: bool = True
) -> Frequencies:
    """Keep the pairs that turn over β_fast times within L, and slow by s those under β_slow.

    A ramp joins the two. It is linear in the pair's index, as in the authors' code, while their paper ramps
    over turns.
    """
    if beta_slow > beta_fast:
        raise UserError("yarn and ntk-by-parts need beta_slow ≤ beta_fast.")

    def pair_that_turns(times: float) -> float:
        return r.dim * math.log(r.train_length / (2 * math.pi * times)) / (2 * math.log(r.theta))

    low, high = pair_that_turns(beta_fast), pair_that_turns(beta_slow)
    if truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, r.dim - 1)
    width = (high - low) or 1e-3  # equal bounds make a step
    return _interpolated(r, share=(np.arange(r.dim // 2) - low) / width)


def llama3(r: RopeParameters, *, low: float = 1, high: float = 4) -> Frequencies:
    """Llama 3.1: keep the pairs that turn over `high` times within L, interpolate those under `low`."""
    if low >= high:
        raise UserError("llama3 needs low < high.")
    turns = r.train_length * r.omega / (2 * math.pi)
    return _interpolated(r, share=(high - turns) / (high - low))


def longrope(
    r: RopeParameters,
    *,
    long: tuple[float, ...] = (),
    short: tuple[float, ...] = (),
    amplitude: float | None = None,
) -> Frequencies:
    """LongRoPE (Ding et al., arXiv 2402.13753): a given divisor for each pair, `short` ones up to L."""
    pairs = r.dim // 2
    short = short or (1.0,) * pairs
    if not len(long) == len(short) == pairs:
        raise UserError(
            f"longrope needs {pairs} divisors, one for each rotated pair, fastest first. "
            "Write longrope:long=1/1.5/2/... and, if you wish, ,short=1/1/1/..."
        )
    amplitude = amplitude or math.sqrt(1 + math.log(r.factor) / math.log(r.train_length))
    if r.length > r.train_length:
        return r.omega / long, amplitude
    return r.omega / short, amplitude


def _interpolated(r: RopeParameters, share: np.ndarray) -> Frequencies:
    """A pair keeps its ω where the share is 0, and has ω/s where it is 1."""
    share = share.clip(0, 1)
    return r.omega * (1 - share + share / r.factor), 1.0
