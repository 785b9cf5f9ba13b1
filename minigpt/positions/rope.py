"""Rotary positions (Su et al., arXiv 2104.09864).

Turn pair i of q and of k by position × ωᵢ. Their product then depends on the offset alone.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from minigpt.kernels import accelerated
from minigpt.positions.checks import require_shape


def inv_freq(dim: int, theta: float) -> np.ndarray:
    """ωᵢ = θ^(−2i/d): from one radian per token down to nearly 1/θ."""
    return theta ** (-np.arange(0, dim, 2) / dim)


@accelerated
def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor, adjacent: bool) -> Tensor:
    cos, sin = cos[:, None], sin[:, None]  # the same for every head
    if adjacent:
        a, b = x[..., 0::2], x[..., 1::2]
    else:
        a, b = x.chunk(2, dim=-1)
    turned = (a * cos - b * sin, a * sin + b * cos)
    if adjacent:
        return torch.stack(turned, dim=-1).flatten(-2).to(x.dtype)
    return torch.cat(turned, dim=-1).to(x.dtype)


@dataclass(frozen=True, eq=False)
class Rotation:
    """An angle for each token and each pair of a head's dimensions."""

    cos: Tensor  # [tokens, head_dim / 2], float32
    sin: Tensor
    adjacent: bool = False  # pair 2i with 2i + 1 (RoFormer), not i with i + head_dim / 2 (Llama)

    def __post_init__(self) -> None:
        require_shape("rotation", self.sin, getattr(self.cos, "shape", ()))

    def rotate(self, x: Tensor) -> Tensor:  # [batch, tokens, heads, head_dim]
        _, tokens, _, head_dim = x.shape
        require_shape("rotation", self.cos, (tokens, head_dim / 2))
        return rotate_pairs(x, self.cos, self.sin, self.adjacent)

    __call__ = rotate

    def at(self, tokens: slice | Tensor) -> "Rotation":
        return Rotation(self.cos[tokens], self.sin[tokens], self.adjacent)

    def times(self, gain: Tensor | float) -> "Rotation":
        """The same angles, with the rotated vector lengthened too. Some scalings sharpen attention so."""
        return Rotation(gain * self.cos, gain * self.sin, self.adjacent)


def rotation_at(positions: Tensor, frequencies: Tensor, adjacent: bool) -> Rotation:
    """The token at position m turns pair i by the angle m · ωᵢ."""
    angles = positions[:, None] * frequencies
    return Rotation(angles.cos(), angles.sin(), adjacent)
