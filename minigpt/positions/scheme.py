"""What a positional scheme is, a module with hooks that the model calls, and the ones that `--pos` knows."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, overload

import torch
from torch import Tensor, nn

from minigpt.support.errors import UserError, spelt, unknown

if TYPE_CHECKING:
    from minigpt.positions.rope import Rotation
    from minigpt.positions.scalings import RopeSettings

BUILT_IN = ("none", "sinusoidal", "learned", "rope", "alibi", "t5", "fox")
SCHEMES: dict[str, type[Scheme]] = {}
ROPE_SETTINGS = ("rope_theta", "rope_pairing", "rope_fraction", "rope_values", "nope_every")
OWN_SETTINGS = (*ROPE_SETTINGS, "pos_scale", "pos_lr")
OWN_CODE = "For one of your own, add --scheme-file FILE.py."


@dataclass(frozen=True)
class Layout:
    """What a scheme is told about the model that it serves."""

    dim: int
    heads: int
    head_dim: int
    context: int
    rope: RopeSettings
    layers: int = 1
    kv_heads: int = 1
    window: int | None = None
    global_every: int | None = None
    nope_every: int | None = None
    scale: float = 1.0  # --pos-scale


@dataclass(frozen=True)
class Band:
    """How a query meets the keys that lie at least `start` and fewer than `stop` tokens behind it."""

    query: Rotation | None = None
    key: Rotation | None = None
    bias: Tensor | None = None  # [heads, distances]
    start: int = 0
    stop: int | None = None
    value: Rotation | None = None  # all bands share their values, so only the first band's counts
    damping: Tensor | None = None  # [tokens]: divides the logarithm of the band's summed weight
    since: int = 0  # of those keys, only the ones from this place in the sequence
    until: int | None = None  # to before this one

    def at(self, tokens: slice) -> Band:
        query, value = self.query and self.query.at(tokens), self.value and self.value.at(tokens)
        key = query if self.key is self.query else self.key and self.key.at(tokens)
        damping = None if self.damping is None else self.damping[tokens]
        return Band(query, key, self.bias, self.start, self.stop, value, damping, self.since, self.until)


class Scores(NamedTuple):
    """A layer's scores are q·k / √head_dim + key_bias, changed by score_mod."""

    q: Tensor  # [batch, tokens, heads, any width], not yet rotated
    k: Tensor  # [batch, tokens, kv_heads, the same width]
    key_bias: Tensor | None = None  # [batch, all tokens so far, heads]. In float64 it may be of any size
    score_mod: Callable[[Tensor, slice, slice], Tensor] | None = None  # a block, its queries and its keys


Keep = Callable[[str, Tensor], Tensor]  # from [batch, tokens, ...] to [batch, all tokens so far, ...]


class Scheme(nn.Module):
    """No positions at all. A scheme overrides the hooks that it needs.

    `positions` holds the place of each token, and `length` is that of the whole sequence. When a cache feeds
    a sequence in pieces, `embed` and `content_scores` see each piece, and the others see all positions once.
    """

    max_length: int | None = None
    takes_scalings = False  # it has RoPE's frequencies for a scaling to change
    _reads: tuple[str, ...] = ()  # of OWN_SETTINGS. It is not inherited

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        """Add to the token vectors, [batch, tokens, dim]."""
        return x

    def rotation(self, positions: Tensor, length: int) -> Rotation | None:
        """Rotate q and k."""
        return None

    def bias(self, distances: Tensor) -> Tensor | None:
        """Add to the score of a key at each distance behind its query: [heads, distances]."""
        return None

    def bands(self, positions: Tensor, length: int) -> list[Band]:
        """The plan for attention in every layer. Override this to treat near and far keys differently."""
        rotation = self.rotation(positions, length)
        return [Band(rotation, rotation, self.bias(torch.arange(length, device=positions.device)))]

    def layer_bands(self, layer: int, positions: Tensor, length: int) -> list[Band] | None:
        """One layer's own plan, in place of `bands`."""
        return None

    def content_scores(self, layer: int, x: Tensor, q: Tensor, k: Tensor, keep: Keep) -> Scores:
        """Make scores depend on the layer's normalised input x. `keep` stores a named tensor in the cache."""
        return Scores(q, k)


def overrides(scheme: Scheme, hook: str) -> bool:
    return getattr(getattr(scheme, hook), "__func__", None) is not getattr(Scheme, hook)


def require_shape(hook: str, given: Tensor, wanted: tuple[float, ...]) -> None:
    if (shape := getattr(given, "shape", None)) != wanted:
        found = type(given).__name__ if shape is None else f"the shape {list(shape)}"
        sizes = ", ".join(f"{size:.12g}" for size in wanted)
        raise UserError(f"the scheme's `{hook}` gave {found}, where the shape [{sizes}] is needed.")


def require_name(kind: str, name: object, is_taken: bool) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name):
        raise UserError(
            f'a {kind} needs a name of letters, digits and hyphens: @register_{kind}("my-{kind}").'
        )
    if is_taken:
        raise UserError(f"{name!r} is a built-in {kind}. Register yours under another name.")


@overload
def register_scheme(name: str) -> Callable[[type[Scheme]], type[Scheme]]: ...
@overload
def register_scheme(name: str, scheme: type[Scheme]) -> type[Scheme]: ...
def register_scheme(name: str, scheme: type[Scheme] | None = None) -> object:
    """Make a subclass of `Scheme` available as `pos=name`. Works as a call or as a decorator."""
    # Users may have had a `fox` of their own before ours, and it goes on working.
    require_name("scheme", name, name in BUILT_IN and name in SCHEMES and name != "fox")

    def register(scheme: type[Scheme]) -> type[Scheme]:
        if not (isinstance(scheme, type) and issubclass(scheme, Scheme)):
            raise UserError(f"the scheme {name!r} must be a subclass of minigpt.Scheme.")
        SCHEMES[name] = scheme
        return scheme

    return register if scheme is None else register(scheme)


def find_scheme(name: str) -> type[Scheme]:
    if name not in SCHEMES:
        raise UserError(f"{unknown('scheme', name, dict.fromkeys([*BUILT_IN, *SCHEMES]))} {OWN_CODE}")
    return SCHEMES[name]


def ignored_settings(name: str) -> set[str]:
    """Those that change nothing under this scheme. A user's own may read any."""
    reads = vars(SCHEMES[name]).get("_reads") if name in SCHEMES else None
    return set() if reads is None else set(OWN_SETTINGS) - set(reads)


def scheme_name(name: str) -> str:
    """In any letter case. NoPE is the usual name for none."""
    name = spelt(name, SCHEMES)
    return "none" if name not in SCHEMES and name.lower() == "nope" else name


def takes_scalings(name: str) -> bool:
    """False for a user's scheme that is not loaded, as in a report."""
    return SCHEMES.get(name, Scheme).takes_scalings


register_scheme("none", Scheme)
