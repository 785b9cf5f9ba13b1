"""From presets, TOML files and flags to checked settings."""

import itertools
import os
import re
import reprlib
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from minigpt.settings import Settings, flag, shown
from minigpt.support.errors import UserError, spelt, unknown
from minigpt.support.files import shipped

Assignments = str | dict[str, Any] | Sequence[Any]
LARGEST_FILE = 1_000_000
NAMES = {
    "device": ("auto", "cpu", "cuda", "mps"),
    "tokenizer": ("bpe", "byte", "char"),
    "data": ("sotu", "sympy-source"),
}


def preset_names() -> list[str]:
    return _names_in(shipped("configs"))


def shipped_presets() -> dict[str, dict[str, Any]]:
    return {name: read_toml(shipped("configs") / f"{name}.toml") for name in preset_names()}


def _names_in(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.toml"))


def read_config(
    config: str | os.PathLike[str] | None,
    pos: str | None = None,
    presets: dict[str, dict[str, Any]] | None = None,
) -> dict[str, Any]:
    """The settings that a preset or a TOML file names. Its [scheme.NAME] table counts under that scheme.

    `presets` are a sweep's own copies of the shipped ones.
    """
    if config is None:
        return {}
    path = find_toml(config, shipped("configs"), kind="preset", file_kind="config")
    given = read_toml(path)
    if presets and path.parent == shipped("configs"):
        given = dict(presets.get(path.stem, given))
    with blaming(path):
        tables = given.pop("scheme", {})
        if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
            raise UserError(
                'scheme holds tables, such as [scheme.learned]. To choose one, write pos = "learned".'
            )
        shared, own = (
            typed(given),
            {typed({"pos": name})["pos"]: typed(table) for name, table in tables.items()},
        )
        return shared | own.get(pos or shared.get("pos", Settings.pos), {})


def find_toml(name: str | os.PathLike[str], folder: Path, kind: str, file_kind: str) -> Path:
    """The file of that name among those shipped in `folder`, or else the user's own."""
    names = _names_in(folder)
    shipped_name = str(name) if Path(name).is_file() else spelt(str(name), names)
    path = folder / f"{shipped_name}.toml" if shipped_name in names else Path(name).expanduser()
    if path.is_file():
        return path
    if path.suffix or len(path.parts) > 1:
        raise UserError(f"there is no {file_kind} file {path}. The {kind}s are: {', '.join(names)}.")
    raise unknown(kind, str(name), names)


def read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > LARGEST_FILE:
        raise UserError(f"{path} is over 1 MB, so it cannot be a file of settings. Text goes in --data.")
    raw = path.read_bytes()
    try:
        return tomllib.loads(raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from error
    except RecursionError:
        raise UserError(f"{path} is nested hundreds deep. Write lines such as steps = 100.") from None
    except ValueError as error:
        raise UserError(f'{path} is not valid TOML: {error}. Write lines such as pos = "rope".') from error


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Say in which file, or in which part of it, a mistake is."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from error


def assigned(given: Assignments, what: str) -> dict[str, Any]:
    """From KEY=VALUE words, or from Python as a dict."""
    found: dict[str, Any] = {}
    for item in [given] if isinstance(given, str | dict) else given or ():
        if not isinstance(item, dict) and not re.fullmatch(r"(?s)[\w-]+=.+", str(item)):
            raise UserError(f"{what} takes KEY=VALUE, with no spaces, as in pos=rope. It got {item!r}.")
        for key, value in item.items() if isinstance(item, dict) else [item.split("=", 1)]:
            is_again = (name := key.lower().replace("-", "_")) in found
            found[name] = f"{found[name]}, {value}" if is_again else value
    return found


def split_list(text: str) -> list[str]:
    """At its commas, but for those between a scaling's options."""
    parts = re.split(r",(?!\w+=)", text)
    for head, tail in itertools.pairwise(parts):
        if _may_be_one_number(head.strip(), tail):
            raise UserError(
                f"{head},{tail} may be one number or two. Write a number with no commas, as in {head}{tail}. "
                f"For two, put a space after the comma, as in '{head}, {tail}'."
            )
    return [part.strip() for part in parts if part.strip()]


def _may_be_one_number(head: str, tail: str) -> bool:
    """1,000 and 12,288 and 196,608 may be. 256,512 and 100,300 and 16,512 are plainly lists."""
    if not re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", f"{head},{tail}"):
        return False
    first, second = int(head), int(tail)
    if tail.startswith("0") or int(head + tail) % 4096 == 0:  # long contexts are such multiples
        return True
    are_doublings = first >= 16 and first.bit_count() == second.bit_count() == 1
    return second > 8 * first and not are_doublings


def typed(given: dict[str, Any], kind: type = Settings, saved: bool = False) -> dict[str, Any]:
    """The same settings, each known and of its type. A key may be spelt like its flag, with hyphens."""
    types = get_type_hints(kind)
    values = {}
    for key, value in given.items():
        name = key.lower().replace("-", "_")
        if isinstance(value, dict):
            raise UserError(
                f"settings have no sections but [scheme.NAME]. Remove the [{key}] line and keep its keys."
            )
        if name not in types:
            raise unknown("setting", key, types)
        if name in values:
            raise UserError(f"{name} is set twice. Keep one.")
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        value = value if saved else _as_meant(name, value, types[name])  # a saved NoPE is a user's own scheme
        if isinstance(value, str) and types[name] in (str, str | None):  # as a path, it need not be Unicode
            values[name] = value
            continue
        try:
            # Strict for truth values alone: 8.0 and "8" can only mean 8, but `layers = true` is a slip.
            values[name] = TypeAdapter(types[name]).validate_python(value, strict=isinstance(value, bool))
        except ValidationError as error:
            reason = error.errors()[0]["msg"].replace("Input should", "must")
            found = shown(value) if isinstance(value, int) else reprlib.repr(value)
            raise UserError(f"{name} ({flag(name)}) {reason}, not {found}.") from error
    return values


def _as_meant(name: str, value: Any, kind: Any) -> Any:
    """Text as people and wandb agents type it: None, 1e3, and names in any letter case."""
    if get_origin(kind) is tuple and isinstance(value, list | tuple):
        return [_as_meant(name, item, get_args(kind)[0]) for item in value]
    if not isinstance(value, str):
        return value
    options = get_args(kind) or (kind,)
    if get_origin(kind) is Literal:
        return spelt(value, options)
    if str not in options:
        if type(None) in options and value.lower() in ("none", "null"):
            return None
        return float(value) if int in options and re.fullmatch(r"\d+\.?\d*[eE]\+?\d{1,2}", value) else value
    if name == "pos":
        from minigpt.positions.registry import scheme_name

        return scheme_name(value)
    if (
        value == "None"
        and type(None) in options
        and name not in ("scaling", "out")
        and not Path(value).exists()
    ):
        return None
    return spelt(value, NAMES[name]) if name in NAMES and not os.path.lexists(value) else value
