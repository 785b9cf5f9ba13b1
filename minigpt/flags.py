"""From the words of a command line to a command's pydantic model, and from that model to `--help`.

argparse writes the help and places the positional arguments. The flags are read here, since argparse refuses
forms that people and wandb agents type, such as `--qk_norm=False`.
"""

import argparse
import re
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar, get_args, get_origin

from pydantic.fields import FieldInfo

from minigpt.support.errors import UserError, errors_in, unknown
from minigpt.support.validation import Checked, flag, split_list

Flags = TypeVar("Flags", bound=Checked)
UNSPLIT = ("text", "grid", "baseline", "models", "where", "label")  # lists whose items may hold commas


class Positional(NamedTuple):
    """Marks a field that is given without a flag."""

    name: str  # as the usage line shows it
    nargs: str | None = None  # as in argparse


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def parse(model: type[Flags], words: list[str], program: str) -> Flags:
    """An instance of the pydantic `model`, filled from the words. `--help` prints the help and exits."""
    parser = Parser(program, usage="%(prog)s", description=model.__doc__, argument_default=argparse.SUPPRESS)
    flags = {}  # each field's name, by its flag
    negations = {}  # the flag that each negation turns off, such as --qk-norm for --no-qk-norm
    for name, field in model.model_fields.items():
        match field.metadata:
            case [Positional(shown, nargs)]:
                parser.add_argument(name, nargs=nargs, metavar=shown, help=field.description)
                parser.usage = f"{parser.usage} {shown}"
            case _:
                parser.add_argument(flag(name), **_help_for(field))
                flags[flag(name)] = name
                if field.annotation is bool:
                    negations[flag(f"no_{name}")] = flag(name)
    parser.usage = f"{parser.usage} [FLAGS]"

    given: dict[str, Any] = {}
    positionals = []
    words = list(words)
    while words and words[0] != "--":
        word = words.pop(0)
        if not _is_flag(word) or word in ("-h", "--help"):
            positionals.append(word)
            continue
        flag_word, *attached = word.split("=", 1)  # `attached` holds the value after =, if any
        flag_word = flag_word.lower().replace("_", "-")
        if flag_word in negations and not attached:
            flag_word, attached = negations[flag_word], ["false"]
        if flag_word not in flags:
            raise unknown("flag", word.partition("=")[0], flags)
        name = flags[flag_word]
        annotation = model.model_fields[name].annotation
        values = attached or _take_values(flag_word, annotation, words)
        if get_origin(annotation) is tuple:
            given[name] = given.get(name, []) + _list_items(name, values)
        else:
            [given[name]] = values
    return model(**given, **vars(parser.parse_args(positionals + words)))


def _is_flag(word: str) -> bool:
    """A negative number is not a flag, and neither is a sentence that starts with a hyphen."""
    return bool(re.fullmatch(r"(?s)--?[A-Za-z][\w-]*(=.*)?|--", word))


def _take_values(flag_word: str, annotation: Any, words: list[str]) -> list[str]:
    """Remove from the front of `words` those that belong to the flag before them."""
    if annotation is bool:
        if words and words[0].lower() in ("true", "false"):
            return [words.pop(0)]
        return ["true"]
    values = []
    while words and not _is_flag(words[0]):
        values.append(words.pop(0))
        if get_origin(annotation) is not tuple:
            break
    if not values and get_origin(annotation) is not tuple:
        raise UserError(f"{flag_word} needs a value. If that starts with a hyphen, write {flag_word}=VALUE.")
    return values


def _list_items(name: str, values: list[str]) -> list[str]:
    """A list takes spaces or commas. A wandb agent writes it as Python does: ['a', 'b']."""
    if name in UNSPLIT:
        return values
    with errors_in(flag(name)):
        return [item for value in values for item in split_list(value.strip("[]").replace("'", ""))]


def _help_for(field: FieldInfo) -> dict[str, Any]:
    """The arguments of `add_argument` that describe a flag."""
    text = field.description
    if field.default not in (None, (), ""):
        text = f"{text} (default: {field.default})"
    if field.annotation is bool:
        return {"help": text, "action": argparse.BooleanOptionalAction}
    if get_origin(field.annotation) is Literal:
        return {"help": text, "choices": get_args(field.annotation)}
    if get_origin(field.annotation) is tuple:
        return {"help": text, "nargs": "+", "metavar": "X"}
    return {"help": text, "metavar": "X"}
