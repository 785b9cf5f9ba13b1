"""--scheme-file: running a user's file of schemes and scalings, and knowing what came from it."""

import hashlib
import os
import runpy
import traceback
from pathlib import Path
from types import CodeType, FunctionType

from minigpt.positions.scalings import SCALINGS, Scaling
from minigpt.positions.scheme import SCHEMES
from minigpt.support.errors import UserError

_FILE_HASHES: dict[object, str] = {}  # of each scheme and scaling that a file registered


def run_scheme_file(path: str | os.PathLike[str]) -> None:
    """Only a user's flag leads here, never a saved run."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise UserError(f"--scheme-file {path} is not a file.")
    before = [(registry, dict(registry)) for registry in (SCHEMES, SCALINGS)]
    try:
        runpy.run_path(str(file))
    except Exception as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{where}: {type(error).__name__}: {error}") from error
    new = [code for now, was in before for name, code in now.items() if was.get(name) is not code]
    ours = SCHEMES["none"]
    _FILE_HASHES.update(
        {code: hashlib.sha256(file.read_bytes()).hexdigest() for code in new if code is not ours}
    )


def code_hash(pos: str, scalings: list[Scaling]) -> str | None:
    """A hash of the user's own code among this scheme and these scalings. Once it is edited, they are others.

    It is that of the --scheme-file. Code from a notebook or an import counts by its own functions.
    """
    scheme, methods = SCHEMES.get(pos), [scaling.method for scaling in scalings]
    for code in [scheme, *methods]:
        if code in _FILE_HASHES:
            return _FILE_HASHES[code]
    own: list[object] = [method.function for method in methods if not method.is_built_in]
    for base in scheme.__mro__ if scheme else ():
        if base.__module__.partition(".")[0] not in ("minigpt", "torch", "builtins"):
            own += [member for name, member in vars(base).items() if name != "__module__"]
    return hashlib.sha256(repr(_described(own)).encode()).hexdigest() if own else None


def _described(thing: object) -> object:
    """What a function does, without its place in a file or in memory."""
    if isinstance(thing, FunctionType):
        enclosed = [cell.cell_contents for cell in thing.__closure__ or ()]
        named = [thing.__globals__.get(name) for name in thing.__code__.co_names]
        constants = [value for value in [*enclosed, *named] if isinstance(value, int | float | str)]
        return _described(
            [thing.__code__, thing.__defaults__, list((thing.__kwdefaults__ or {}).items()), constants]
        )
    if isinstance(thing, CodeType):
        return [thing.co_code, thing.co_names, _described(thing.co_consts)]
    if isinstance(thing, list | tuple):
        return [_described(item) for item in thing]
    return thing if isinstance(thing, int | float | str) else None
