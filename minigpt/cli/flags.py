"""From the words of a command line, as people and wandb agents type them, to a command's flags."""

import re
from dataclasses import replace
from typing import Any, TypeVar, get_origin, get_type_hints

import tyro

from minigpt.presets import blaming, split_list, typed
from minigpt.settings import flag
from minigpt.support.errors import UserError

Parsed = TypeVar("Parsed")
WHOLE = ("text", "grid", "baseline", "models")  # lists whose items may hold commas
POSITIONAL = ("model", "more_models", "folders", "names", "file_or_name")


def parse_flags(
    kind: type[Parsed], argv: list[str], program: str, runs_code: bool = True
) -> tuple[Parsed, set[str]]:
    """The flags, and the names of those that were typed. tyro gets the rest: help, typos and positionals."""
    types = {name: hint for name, hint in get_type_hints(kind).items() if name not in POSITIONAL}
    given: dict[str, Any] = {}
    words, rest = list(argv), []
    while words and words[0] != "--":
        word = words.pop(0)
        head, has_value, value = word.partition("=")
        name = head[2:].lower().replace("-", "_") if head.startswith("--") else ""
        if name.startswith("no_") and types.get(name[3:]) is bool and not has_value:
            given[name[3:]] = False
        elif name not in types:
            rest.append(word)
        elif types[name] is bool:
            is_spelt_out = not has_value and words and words[0].lower() in ("true", "false")
            given[name] = value if has_value else words.pop(0) if is_spelt_out else True
        elif get_origin(types[name]) is tuple:
            items = [value] if has_value else []
            while not has_value and words and not _is_flag(words[0]):
                items.append(words.pop(0))
            given[name] = [*given.get(name, []), *(part for item in items for part in _split(name, item))]
        elif has_value or (words and not _is_flag(words[0])):
            given[name] = value if has_value else words.pop(0)
        else:
            raise UserError(f"{head} needs a value. If that starts with a hyphen, write {head}=VALUE.")
    parsed = tyro.cli(kind, args=rest + words, prog=program, config=(tyro.conf.DisallowNone,))
    if runs_code and given.get("scheme_file", "None") not in ("", "None"):  # first, since it brings names
        from minigpt.positions.own_code import run_scheme_file

        run_scheme_file(given["scheme_file"])
    return replace(parsed, **typed(given, kind)), set(given)  # type: ignore[type-var]


def _is_flag(word: str) -> bool:
    return bool(re.fullmatch(r"(?s)--?[A-Za-z][\w-]*(=.*)?|--", word))


def _split(name: str, item: str) -> list[str]:
    if name in WHOLE:
        return [item]
    with blaming(flag(name)):
        return split_list(item.removeprefix("[").removesuffix("]").replace("'", ""))
