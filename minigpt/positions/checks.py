"""The checks that turn a mistake in a user's own scheme or scaling into a clear message."""

import re
from collections.abc import Container

from minigpt.support.errors import UserError

OWN_CODE = "For one of your own, add --scheme-file FILE.py."


def require_free_name(kind: str, name: object, built_in: Container[str]) -> None:
    """Refuse a name that a flag could not spell, or that is taken. `kind` is "scheme" or "scaling"."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name):
        raise UserError(
            f'a {kind} needs a name of letters, digits and hyphens: @register_{kind}("my-{kind}").'
        )
    if name in built_in:
        raise UserError(f"{name!r} is a built-in {kind}. Register yours under another name.")


def require_shape(hook: str, given: object, wanted: tuple[float, ...]) -> None:
    """Refuse what a scheme's hook returned, unless it is a tensor of the wanted shape."""
    shape = getattr(given, "shape", None)
    if shape == wanted:
        return
    found = type(given).__name__
    if shape is not None:
        found = f"the shape {list(shape)}"
    sizes = ", ".join(f"{size:.12g}" for size in wanted)
    raise UserError(f"the scheme's `{hook}` gave {found}, where the shape [{sizes}] is needed.")
