"""Scalings that leave near keys as they are, and hide far keys or give them offsets seen in training.

As in frequencies.py, L is the training length, s the factor, and keyword-only arguments are the options.
Here i is the position of a query, j that of a key, and i − j their offset. Keys at an offset of w or more are
far. Sinks are the first tokens of the sequence.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from minigpt.positions.frequencies import RopeParameters

if TYPE_CHECKING:
    from torch import Tensor

SINKS = 4  # Heads put their spare attention on the first few tokens (Xiao et al., arXiv 2309.17453).
BLUR = (
    128  # the most offsets that `peaks` averages over. Far more would mute pairs that SmolLM-135M copies with
)

ByPosition = Callable[["Tensor"], "Tensor"]


class FarKeys(NamedTuple):
    """The keys that lie `window` or more tokens back are rotated, with their query, by other positions."""

    window: int
    query_position: ByPosition
    key_position: ByPosition
    power: ByPosition | None = None  # the p of `tempered`, from the query's position
    blur: int = 0  # the query's rotation is averaged over this many offsets
    sink_offset: int | None = None  # if given, the sinks are treated apart, as keys at this offset


class Window(NamedTuple):
    """A query sees the last `size` keys, and the first `sinks` tokens as if they lay `sink_offset` back."""

    size: int
    sinks: int = 0
    sink_offset: int = 0


def sliding_window(r: RopeParameters, *, size: int | None = None, sinks: int = 0) -> Window:
    """Each query sees the last L keys, as in training, and no others. Any scheme can take this.

    With sinks, the first tokens stay in sight, at the window's far edge (Xiao et al., arXiv 2309.17453;
    Han et al., arXiv 2308.16137).
    """
    size = size or r.train_length
    return Window(size, sinks, sink_offset=min(size, r.train_length) - 1)


def rerope(r: RopeParameters, *, window: int | None = None) -> FarKeys:
    """ReRoPE (Su, kexue.fm/archives/9708): every offset at or past w counts as w."""
    w = window or max(1, r.train_length // 2)
    return _all_at(offset=w, window=w)


def self_extend(r: RopeParameters, *, window: int | None = None, group: int | None = None) -> FarKeys:
    """Self-Extend (Jin et al., arXiv 2401.01325): far tokens share a position in groups of g.

    The default g is the smallest for which s·L tokens fit: (L − w)·g + w ≥ s·L.
    """
    w = window or max(1, r.train_length // 4)
    g = group or math.ceil((r.factor * r.train_length - w) / (r.train_length - w))
    # The shift makes the far offsets start where the near ones end.
    return FarKeys(w, query_position=lambda i: i // g + w - w // g, key_position=lambda j: j // g)


def tempered(r: RopeParameters, *, window: int | None = None, offset: int | None = None) -> FarKeys:
    """ReRoPE, where the far keys together weigh the p-norm of their weights, and not the sum.

    N equal keys then weigh N^(1/p) times one, and p is chosen to make that what it was in training. A lone
    peak keeps its whole weight. APE (Yang et al., arXiv 2502.05431) merges its chunks so, with a fixed p.
    """
    w, offset = _window_and_offset(r, window, offset)
    in_training = max(2, r.train_length - w)

    def power(i: "Tensor") -> "Tensor":
        return (i + 1 - w).clamp(min=in_training).log() / math.log(in_training)

    return _all_at(offset, w)._replace(power=power)


def peaks(r: RopeParameters, *, window: int | None = None, offset: int | None = None) -> FarKeys:
    """`tempered` with a higher p, so that the far keys weigh little more than the best of them.

    The first tokens would then often be the best and hide the rest, so they keep a weight of their own.
    A fast pair's phase at one fixed offset is noise, which a blur over the offsets around it averages out.
    """
    w, offset = _window_and_offset(r, window, offset)

    def power(i: "Tensor") -> "Tensor":
        return 1 + ((i + 1 - w) / (r.train_length - w)).clamp(min=1).log()

    blur = min(BLUR, r.train_length // 2)
    return _all_at(offset, w)._replace(power=power, blur=blur, sink_offset=(offset + w) // 2)


def _all_at(offset: int, window: int) -> FarKeys:
    """Every key past the window lies at this one offset from its query."""
    return FarKeys(window, query_position=lambda i: 0 * i + offset, key_position=lambda j: 0 * j)


def _window_and_offset(r: RopeParameters, window: int | None, offset: int | None) -> tuple[int, int]:
    """Return the window, which is 3L/4 by default, and the far keys' offset, which is L/2."""
    return window or max(1, 3 * r.train_length // 4), offset or max(1, r.train_length // 2)
