"""RoPE as a scheme: the formulas of rope.py under a model's settings, and its bands under a scaling."""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.positions.layout import RopeSettings
from minigpt.positions.remap import SINKS, FarKeys
from minigpt.positions.rope import Rotation, inv_freq, rotation_at
from minigpt.positions.scheme import Band, Scheme


class Rope(Scheme):
    """Nothing is stored. Angles are made afresh in float32, so no cast of the model can blur them."""

    def rotation(self, positions: Tensor, length: int) -> Rotation:
        return self.turn(positions, inv_freq(self.layout.rope.dim, self.layout.rope.theta))

    def turn(self, positions: Tensor, frequencies: np.ndarray) -> Rotation:
        """Return the rotation of these positions at these frequencies. A scaling may change either."""
        return rotation_at(positions, self.per_pair(frequencies, positions.device), self.layout.rope.adjacent)

    def per_pair(self, frequencies: np.ndarray, device: torch.device) -> Tensor:
        """Return a frequency for each pair of a head. It is 0 for those that --rope-fraction leaves out."""
        turning = torch.tensor(frequencies, dtype=torch.float32, device=device)
        return F.pad(turning, (0, self.layout.head_dim // 2 - len(frequencies)))

    def scaled_bands(self, rope: RopeSettings, rotates: bool, positions: Tensor, length: int) -> list[Band]:
        """Return a layer's bands under the scaling of `rope`: the near keys, then any far ones."""
        r = rope.parameters(length)
        frequencies, amplitude = rope.scaling.frequencies(r)
        far = rope.scaling.remapping(r)
        if not rotates:
            if not (rope.scaling.logn or isinstance(far, FarKeys)):
                return [Band()]
            # A rotation by nothing still carries the gains that +logn and `tempered` put on the queries.
            frequencies, amplitude = 0 * frequencies, 1.0

        rotation = self.turn(positions, frequencies)
        sharpened = rotation.times(amplitude)
        near = Band(sharpened, sharpened)
        if rope.values:  # an amplitude is meant to sharpen the scores, so it is left off the values
            near = replace(near, value=rotation)
        if isinstance(far, FarKeys):
            return [replace(near, stop=far.window), *self._far_bands(far, positions, frequencies)]
        return [near]

    def _far_bands(self, far: FarKeys, positions: Tensor, frequencies: np.ndarray) -> list[Band]:
        """Return the bands of the keys past the window, which are rotated as if they stood elsewhere."""
        # The mean of e^(iωΔ) over a span of b offsets is its value at their middle, times sin(ωb/2) / (ωb/2).
        fade = torch.sinc(self.per_pair(frequencies, positions.device) * far.blur / (2 * math.pi))
        query = self.turn(far.query_position(positions), frequencies).times(fade)
        key = self.turn(far.key_position(positions), frequencies)
        if far.power is None:
            return [Band(query, key, start=far.window)]

        # The far keys weigh (Σ weightᵖ)^(1/p): their scores are multiplied by p, and their log-sum divided.
        power = far.power(positions)
        damped = Band(query.times(power[:, None]), key, start=far.window, damping=power)
        if far.sink_offset is None:
            return [damped]

        # The keys of the first tokens are left unturned, so the query's position is their offset.
        sink_query = self.turn(0 * positions + far.sink_offset, frequencies).times(fade)
        return [replace(damped, since=SINKS), Band(sink_query, start=far.window, until=SINKS)]
