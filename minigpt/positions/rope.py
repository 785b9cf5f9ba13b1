"""Rotary positions (Su et al., arXiv 2104.09864).

Turn pair i of q and of k by position × ωᵢ. Their product then depends on the offset alone.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.kernels import accelerated
from minigpt.positions.scheme import ROPE_SETTINGS, Scheme, register_scheme, require_shape


def inv_freq(dim: int, theta: float) -> np.ndarray:
    """ωᵢ = θ^(−2i/d): from one radian per token down to nearly 1/θ."""
    return theta ** (-np.arange(0, dim, 2) / dim)


@accelerated
def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor, adjacent: bool) -> Tensor:
    cos, sin = cos[:, None], sin[:, None]  # the same for every head
    a, b = (x[..., 0::2], x[..., 1::2]) if adjacent else x.chunk(2, dim=-1)
    turned = (a * cos - b * sin, a * sin + b * cos)
    joined = torch.stack(turned, dim=-1).flatten(-2) if adjacent else torch.cat(turned, dim=-1)
    return joined.to(x.dtype)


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


@register_scheme("rope")
class Rope(Scheme):
    """Nothing is stored. Angles are made afresh in float32, so no cast of the model can blur them."""

    takes_scalings, _reads = True, ROPE_SETTINGS

    def rotation(self, positions: Tensor, length: int) -> Rotation:
        return self.turn(positions, inv_freq(self.layout.rope.dim, self.layout.rope.theta))

    def turn(self, positions: Tensor, frequencies: np.ndarray, amplitude: float = 1.0) -> Rotation:
        """Scalings call this with other frequencies, or with other positions."""
        angles = positions[:, None] * self.per_pair(frequencies, positions.device)
        return Rotation(amplitude * angles.cos(), amplitude * angles.sin(), self.layout.rope.adjacent)

    def per_pair(self, frequencies: np.ndarray, device: torch.device) -> Tensor:
        """Under --rope-fraction, the rest of the head's pairs stand still."""
        turning = torch.tensor(frequencies, dtype=torch.float32, device=device)
        return F.pad(turning, (0, self.layout.head_dim // 2 - len(frequencies)))
