"""The schemes that `--pos` knows, and which settings each of them reads.

A built-in scheme's class is imported when a model is built, so asking about a scheme loads no torch.
"""

import pkgutil
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from minigpt.positions.checks import OWN_CODE, require_free_name
from minigpt.support.errors import UserError, match_case, unknown

if TYPE_CHECKING:
    from minigpt.positions.scheme import Scheme

ROPE_SETTINGS = ("rope_theta", "rope_pairing", "rope_fraction", "rope_values", "nope_every")
SCHEME_SETTINGS = (*ROPE_SETTINGS, "pos_scale", "pos_lr", "pos_init")


@dataclass(frozen=True, eq=False)
class Entry:
    """A scheme's class, or "module:Class" for one in this package, and the settings that it reads."""

    scheme: "str | type[Scheme]"
    reads: tuple[str, ...]
    takes_scalings: bool = False


SCHEMES = {
    "none": Entry("scheme:Scheme", reads=()),
    "sinusoidal": Entry("absolute:Sinusoidal", reads=("pos_scale",)),
    "learned": Entry("absolute:Learned", reads=("pos_scale", "pos_lr", "pos_init")),
    "rope": Entry("rope_scheme:Rope", reads=ROPE_SETTINGS, takes_scalings=True),
    "alibi": Entry("biases:Alibi", reads=("pos_scale",)),
    "t5": Entry("biases:T5", reads=("pos_lr",)),
    "fox": Entry("biases:Fox", reads=("pos_scale", "pos_lr")),
}
BUILT_IN = tuple(SCHEMES)


def register_scheme(name: str, scheme: "type[Scheme] | None" = None) -> Any:
    """Make a subclass of `Scheme` available as `pos=name`. This works as a call or as a decorator."""
    require_free_name("scheme", name, BUILT_IN)
    if scheme is None:
        return partial(register_scheme, name)
    if not (isinstance(scheme, type) and issubclass(scheme, find_scheme("none"))):
        raise UserError(f"the scheme {name!r} must be a subclass of minigpt.Scheme.")
    SCHEMES[name] = Entry(scheme, reads=SCHEME_SETTINGS)  # a user's own may read any
    return scheme


def find_scheme(name: str) -> "type[Scheme]":
    """Return the class of the scheme with this name."""
    if name not in SCHEMES:
        raise UserError(f"{unknown('scheme', name, SCHEMES)} {OWN_CODE}")
    scheme = SCHEMES[name].scheme
    if isinstance(scheme, str):
        return pkgutil.resolve_name(f"minigpt.positions.{scheme}")
    return scheme


def scheme_name(text: str) -> str:
    """Return the name that a user means, in whichever letter case. NoPE is the usual name for none."""
    name = match_case(text, SCHEMES)
    if name not in SCHEMES and name.lower() == "nope":
        return "none"
    return name


def ignored_settings(name: str) -> set[str]:
    """Return the settings that change nothing under this scheme, which may be one that is not loaded."""
    if name not in SCHEMES:
        return set()
    return set(SCHEME_SETTINGS) - set(SCHEMES[name].reads)


def takes_scalings(name: str) -> bool:
    """Say whether the scheme has RoPE's frequencies for a scaling to change."""
    return name in SCHEMES and SCHEMES[name].takes_scalings
