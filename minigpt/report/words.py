"""The sentences of a report, and the terms that it explains. templates/sentences.txt holds their words."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from minigpt.measure.statistics import COPYING_GAIN
from minigpt.support.tables import listing


def say(sentence: str, /, **values: Any) -> str:
    """Fill in the macro of that name. The result is plain text, which each format escapes for itself."""
    return " ".join(getattr(_template(), sentence)(**values).split())


def terms() -> dict[str, str]:
    """Return the explanation of each term, by a pattern that finds the term."""
    return dict(_template().terms)


@cache
def _template() -> Any:
    templates = Environment(loader=PackageLoader("minigpt"), undefined=StrictUndefined, trim_blocks=True)
    templates.filters.update(
        listing=listing, quoted=_quoted, introduced=_introduced, models=_models, setting=setting_name
    )
    return templates.get_template("sentences.txt").make_module({"COPYING_GAIN": COPYING_GAIN})


def _quoted(name: str) -> str:
    """A name with a comma in it would read as a list."""
    return f"“{name}”" if "," in name else name


def _introduced(name: str) -> str:
    """The first sentence explains the one name that would read as a plain word."""
    return "none (no positions)" if name == "none" else _quoted(name)


def _models(names: list[str]) -> str:
    if len(names) > 4:
        return f"{len(names)} of the models"
    return listing(list(map(_quoted, names)))


def setting_name(name: str) -> str:
    """Name a setting in a sentence or on an axis."""
    return "learning rate" if name == "lr" else name
