"""--scheme-file: running a user's file of schemes and scalings, and knowing what came from it."""

import hashlib
import os
import runpy
import traceback
from pathlib import Path
from types import CodeType, FunctionType

from minigpt.positions.registry import SCHEMES
from minigpt.positions.scalings import SCALINGS, Scaling
from minigpt.support.errors import UserError

_FILE_HASHES: dict[object, str] = {}  # for each entry of SCHEMES and SCALINGS that a file registered


def run_scheme_file(path: str | os.PathLike[str]) -> None:
    """Run the file, which registers its schemes and scalings. A user's flag leads here, never a saved run."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise UserError(f"--scheme-file {path} is not a file.")
    before = {*SCHEMES.values(), *SCALINGS.values()}
    try:
        runpy.run_path(str(file))
    except Exception as error:
        place = path
        for frame in traceback.extract_tb(error.__traceback__):
            if frame.filename == str(file):
                place = f"{path}, line {frame.lineno}"
        raise UserError(f"{place}: {type(error).__name__}: {error}") from error
    for entry in {*SCHEMES.values(), *SCALINGS.values()} - before:
        _FILE_HASHES[entry] = hashlib.sha256(file.read_bytes()).hexdigest()


def code_hash(pos: str, scalings: list[Scaling]) -> str | None:
    """Return a hash of the user's own code among this scheme and these scalings, or None if there is none.

    Code from a --scheme-file has that file's hash. Code from a notebook or an import is hashed by what its
    functions do.
    """
    entry = SCHEMES.get(pos)
    methods = [scaling.method for scaling in scalings]
    for registered in [entry, *methods]:
        if registered in _FILE_HASHES:
            return _FILE_HASHES[registered]
    own: list[object] = [method.function for method in methods if not method.is_built_in]
    if entry and isinstance(entry.scheme, type):
        for base in entry.scheme.__mro__:
            if base.__module__.partition(".")[0] not in ("minigpt", "torch", "builtins"):
                own += [member for name, member in vars(base).items() if name != "__module__"]
    if not own:
        return None
    return hashlib.sha256(repr(_described(own)).encode()).hexdigest()


def _described(thing: object) -> object:
    """Return what a function does, without its place in a file or in memory."""
    match thing:
        case FunctionType():
            enclosed = [cell.cell_contents for cell in thing.__closure__ or ()]
            named = [thing.__globals__.get(name) for name in thing.__code__.co_names]
            constants = [value for value in enclosed + named if isinstance(value, int | float | str)]
            options = list((thing.__kwdefaults__ or {}).items())
            return _described([thing.__code__, thing.__defaults__, options, constants])
        case CodeType():
            return [thing.co_code, thing.co_names, _described(thing.co_consts)]
        case list() | tuple():
            return [_described(item) for item in thing]
        case int() | float() | str():
            return thing
    return None
