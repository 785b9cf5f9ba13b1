"""Turn values, as people type them, into checked ones. Flags, TOML keys and keywords all come this way."""

import itertools
import os
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from minigpt.support.errors import UserError, choice, match_case, unknown

Assignments = str | dict[str, Any] | Sequence[Any]
LARGEST_COUNT = 10**12
# In these fields the word None is taken as a name. Elsewhere it leaves the value unset.
NONE_IS_A_NAME = ("scaling", "out")


class Checked(BaseModel):
    """A frozen group of settings. Each field has a type, a range, a default, and a docstring for `--help`."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, defer_build=True)

    def __init__(self, /, **given: Any) -> None:
        self._fill(given)
        self.check()

    def check(self) -> None:
        """Refuse values that do not fit each other."""

    @classmethod
    def typed(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Check and convert only the given fields, each by itself. A config file holds such a part."""
        draft = cls.model_construct()
        return {name: getattr(draft, name) for name in draft._fill(given)}

    def replace(self, **changes: Any) -> Self:
        return type(self)(**self.model_dump() | changes)

    def part(self, group: type["Checked"]) -> dict[str, Any]:
        """The values of the fields that come from one base class."""
        return {name: getattr(self, name) for name in group.model_fields}

    def _fill(self, given: Mapping[str, Any]) -> Iterable[str]:
        """Set the fields, and return the names of those that were given."""
        fields = type(self).model_fields
        values = {
            name: _as_meant(name, value, fields[name].annotation)
            for name, value in by_field_name(given, fields).items()
        }
        try:
            super().__init__(**values)
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(f"{flag(str(first['loc'][0]))} {complaint(first)}") from error
        return values


def by_field_name(given: Mapping[str, Any], names: Collection[str], kind: str = "setting") -> dict[str, Any]:
    """The values under their fields' names. A key may have hyphens like its flag, and any letter case."""
    values = {}
    for key, value in given.items():
        name = key.lower().replace("-", "_")
        if name not in names:
            raise unknown(kind, key, names)
        if name in values:
            raise UserError(f"{name} is set twice. Keep one.")
        values[name] = value
    return values


def _as_meant(name: str, value: Any, annotation: Any) -> Any:
    """Read a value as people and wandb agents write it: None, 1e3, any letter case, one item for a list."""
    if isinstance(value, os.PathLike) and name != "text":  # a file's name must not be scored as its text
        value = os.fspath(value)
    if get_origin(annotation) is tuple:
        item_name, item_type = name.removesuffix("s"), get_args(annotation)[0]
        return [_as_meant(item_name, item, item_type) for item in _as_list(value)]
    if get_origin(annotation) is Literal:
        return choice(name.replace("_", " "), value, get_args(annotation))
    types = _types_in(annotation)
    if isinstance(value, bool) and types & {int, float}:
        # pydantic would take it for 0 or 1, but `layers = true` is a slip. As a string, it is refused.
        return str(value)
    if not isinstance(value, str):
        return value

    if str in types:
        means_none = value == "None" and name not in NONE_IS_A_NAME and not os.path.lexists(value)
    else:
        means_none = value.lower() in ("none", "null")
    if means_none and type(None) in types:
        return None
    if int in types and re.fullmatch(r"\d+\.?\d*[eE]\+?\d{1,2}", value):
        return float(value)
    return value


def _as_list(value: Any) -> Iterable[Any]:
    if value is None:
        return []
    if isinstance(value, str | dict) or not isinstance(value, Iterable):
        return [value]
    return value


@cache
def _types_in(annotation: Any) -> set[Any]:
    """The members of a union, without their ranges."""
    if get_origin(annotation) is Annotated:
        return _types_in(get_args(annotation)[0])
    return {kind for member in get_args(annotation) for kind in _types_in(member)} or {annotation}


def complaint(error: Mapping[str, Any]) -> str:
    """One of pydantic's errors as the rest of a sentence, such as "must be at least 1, not 0."."""
    if error["type"] == "value_error":  # from a validator of our own
        return str(error["ctx"]["error"])
    rule = re.sub(r"^\w+ should", "must", error["msg"])
    return f"{rule}, not {shown(error['input'])}."


def flag(name: str) -> str:
    """The flag of a field. A last underscore, as in `json_`, is not part of it."""
    return "--" + name.rstrip("_").replace("_", "-")


def shown(value: object) -> str:
    """A value in few characters. Python refuses to write out a very long integer."""
    if isinstance(value, int) and abs(value) > 1e30:
        return "a number of over 30 digits"
    return reprlib.repr(value)


def must_be(what: str, holds: Callable[[Any], bool]) -> AfterValidator:
    """A field's range, with the words that a message uses for it."""

    def check(value: Any) -> Any:
        if not holds(value):
            raise ValueError(f"must be {what}, not {shown(value)}.")
        return value

    return AfterValidator(check)


def at_least(least: int) -> AfterValidator:
    return must_be(f"at least {least}", lambda value: value >= least)


def at_most(most: int) -> AfterValidator:
    return must_be(f"at most {most:,}", lambda value: value <= most)


def any_case(*names: str) -> AfterValidator:
    """A validator that reads these names in any letter case. The path of an existing file stays as it is."""

    def read(text: str) -> str:
        if os.path.lexists(text):
            return text
        return match_case(text, names)

    return AfterValidator(read)


Count = Annotated[int, at_least(1), at_most(LARGEST_COUNT)]
CountOrZero = Annotated[int, at_least(0), at_most(LARGEST_COUNT)]
Length = Annotated[Count, at_least(2)]
Positive = Annotated[float, must_be("above 0, and fit in 32 bits", lambda value: 0 < value <= 1e36)]
NotNegative = Annotated[float, at_least(0), at_most(LARGEST_COUNT)]
Share = Annotated[float, must_be("a share, from 0 to 1", lambda value: 0 <= value <= 1)]
ShareAboveZero = Annotated[float, must_be("above 0 and at most 1", lambda value: 0 < value <= 1)]
Seed = Annotated[int, must_be("at least 0 and below 2^63", lambda value: 0 <= value < 2**63)]


def assigned(given: Assignments, what: str) -> dict[str, Any]:
    """Read KEY=VALUE words, or dicts from Python. A key that comes twice collects its values."""
    values: dict[str, Any] = {}
    for item in _as_list(given):
        if not isinstance(item, dict):
            if not re.fullmatch(r"(?s)[\w-]+=.+", str(item)):
                raise UserError(f"{what} takes KEY=VALUE, with no spaces, as in pos=rope. It got {item!r}.")
            item = dict([item.split("=", 1)])
        for key, value in item.items():
            name = key.lower().replace("-", "_")
            if name in values:
                value = f"{values[name]}, {value}"
            values[name] = value
    return values


def split_list(text: str) -> list[str]:
    """Split a list at its commas, but not at those between options, as in NAME:a=1,b=2."""
    parts = re.split(r",(?!\w+=)", text)
    for head, tail in itertools.pairwise(parts):
        if _may_be_one_number(head.strip(), tail):
            raise UserError(
                f"{head},{tail} may be one number or two. Write a number with no commas, as in {head}{tail}. "
                f"For two, put a space after the comma, as in '{head}, {tail}'."
            )
    return [part.strip() for part in parts if part.strip()]


def _may_be_one_number(head: str, tail: str) -> bool:
    """Whether HEAD,TAIL may be one number, with a comma after its thousands.

    1,000 and 12,288 and 196,608 may be one number. 256,512 and 100,300 and 16,512 are plainly lists.
    """
    if not re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", f"{head},{tail}"):
        return False
    if tail.startswith("0") or int(head + tail) % 4096 == 0:  # long contexts are such multiples
        return True
    first, second = int(head), int(tail)
    are_doublings = first >= 16 and first.bit_count() == second.bit_count() == 1  # both are powers of 2
    return second > 8 * first and not are_doublings
