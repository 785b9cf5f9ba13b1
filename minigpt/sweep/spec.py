"""The sweep file, as typed tables. docs/sweeps.md describes it."""

import os
import re
from collections.abc import Collection
from functools import partial
from typing import Annotated, Any, NamedTuple, Self, get_origin

from pydantic import BaseModel, PlainValidator, ValidationError, model_validator

from minigpt.options import EvaluateOptions, MeasureOptions, ProbeOptions, SweepOptions
from minigpt.runs.records import Json
from minigpt.settings import EXECUTION, Settings
from minigpt.support.errors import UserError
from minigpt.support.validation import (
    Count,
    CountOrZero,
    Seed,
    assigned,
    at_least,
    by_field_name,
    complaint,
    must_be,
    split_list,
)

# For each key that is an error in most tables, the remedy.
MISPLACED = {
    "seed": "Write seeds = [0, 1] above the first [table], or give --seeds 0 1.",
    "seeds": "Move it above the first [table].",
    "out": "The sweep names its runs. Give the sweep's folder with --out.",
    "device": "Give it with --device.",
    "scheme_file": "A file never runs code. Give it with --scheme-file.",
}
SETTINGS = [name for name in Settings.model_fields if name not in MISPLACED]


def _table(table: Any, keys: Collection[str], kind: str = "key") -> Json:
    """Check that this is a table of these keys, and return it with one spelling for each."""
    if not isinstance(table, dict):
        raise UserError(f"must be a table, not {table!r}.")
    for key, value in table.items():
        name = key.replace("-", "_")
        if name in MISPLACED and name not in keys:
            raise UserError(f"{key} cannot be set here. {MISPLACED[name]}")
        if value == []:
            raise UserError(f"{key} is an empty list. Add a value, or leave it out.")
    return by_field_name(table, keys, kind)


def listed(value: Any) -> list[Any]:
    """One value, or one [table], stands for a list of one."""
    if isinstance(value, list):
        return value
    return [value]


def _settings(table: Any) -> Json:
    """Read a table that has one value for each of its settings."""
    settings = _table(table, SETTINGS, "setting")
    for name, value in settings.items():
        if isinstance(value, list):
            raise UserError(f"{name} is a list. Give one value, or move it to the grid.")
    return Settings.typed(settings)


def _choices(names: Collection[str], table: Any) -> Json:
    """Read a table that has a list of values for each of its settings."""
    choices = {}
    for name, values in _table(table, names, "setting").items():
        choices[name] = [Settings.typed({name: value})[name] for value in listed(values)]
    return choices


class Request(NamedTuple):
    """An [[evaluate]] or a [[probe]] table."""

    where: Json
    options: MeasureOptions


def _request(kind: type[MeasureOptions], table: Any) -> Request:
    """Read a table of the options of `evaluate` or `probe`, which may also have `where`."""
    given = _table(table, sorted({"where", *kind.model_fields} - {"out", "device", "dry_run"}))
    if not isinstance(given.get("pairs"), str | None):
        raise UserError("pairs must be the name of a file.")
    where = _choices(Settings.model_fields, given.pop("where", {}))
    return Request(where, kind(**given))


Values = Annotated[Json, PlainValidator(_settings)]
Grid = Annotated[Json, PlainValidator(partial(_choices, SETTINGS))]
Where = Annotated[Json, PlainValidator(partial(_choices, Settings.model_fields))]
Name = Annotated[str, must_be("a name", bool)]
Word = Annotated[str, must_be("one word", re.compile(r"\S+").fullmatch)]  # It goes into a batch script.


class Table(BaseModel, strict=True):
    """A table of the file, whose keys are the fields."""

    @model_validator(mode="before")
    @classmethod
    def _read(cls, table: Any) -> Json:
        """Check the keys, and let one value stand for a list wherever a field is one."""
        values = _table(table, cls.model_fields)
        for name in values:
            if get_origin(cls.model_fields[name].annotation) is list:
                values[name] = listed(values[name])
        return values


class Stage(Table):
    """Some runs, and what follows each of them."""

    settings: Values = {}
    grid: Grid = {}
    evaluate: list[Annotated[Request, PlainValidator(partial(_request, EvaluateOptions))]] = []
    probe: list[Annotated[Request, PlainValidator(partial(_request, ProbeOptions))]] = []
    fine_tune: list["FineTune"] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        """Refuse settings that cannot be fixed or varied here."""
        for name in self.grid:
            if name in self.settings:
                raise UserError(f"{name} is in both settings and grid. Keep one.")
            if name in EXECUTION:
                raise UserError(f"{name} does not change what a run learns. Give one value, under settings.")
        if isinstance(self, FineTune) and "init_from" in self.settings | self.grid:
            raise UserError("a fine-tune starts from each run that `where` matches. Leave out init_from.")
        return self


class FineTune(Stage):
    """Runs that start from those of the enclosing stage."""

    where: Where = {}


class Group(Stage):
    """Runs that start from a preset, once for each seed."""

    preset: Name | None = None
    seeds: list[Seed] = []


class Slurm(Table):
    """What each job asks of the cluster."""

    partition: Word | None = None
    account: Word | None = None
    qos: Word | None = None
    constraint: Word | None = None
    exclude: Word | None = None
    gres: Word | None = None
    mem: Word | None = None
    gpus: CountOrZero = 0
    cpus_per_task: Count = 1
    timeout_min: Annotated[int, at_least(3)] = 60  # A job is told to stop 90 seconds before its limit.


class Sweep(Group):
    """The whole file. Its top level is a group too."""

    title: str | None = None
    group: list[Group] = []
    slurm: Slurm = Slurm()
    baseline: Values = {}
    tune: list[Name] = []
    claims: bool | None = None  # None leaves it to the defaults of the sweep's folder
    models: list[Name] = []

    @property
    def has_runs_of_its_own(self) -> bool:
        """Say whether the top level makes runs. If not, its measurements are for `models` alone."""
        if self.settings or self.grid or self.fine_tune:
            return True
        if self.models:
            return bool(self.preset and not self.group)
        return bool(self.evaluate or self.probe or not self.group)


def read_sweep(tables: Json, options: SweepOptions, source: object) -> Sweep:
    """Lay the flags over the file's tables. An error names the file as `source`."""
    grid = assigned(options.grid, "--grid")
    for name, values in grid.items():
        if isinstance(values, str):
            grid[name] = split_list(values)
    flags: Json = {"preset": options.config, "seeds": options.seeds, "models": options.models, "grid": grid}
    flags["baseline"] = assigned(options.baseline, "--baseline")
    flags["tune"] = options.tune
    flags = {key: value for key, value in flags.items() if value}
    if "claims" in options.model_fields_set:
        flags["claims"] = options.claims
    if not tables and not flags:
        raise UserError(
            f'{source} is empty. Give --grid pos=none,rope, or a file with [grid] and pos = ["none", "rope"].'
        )

    try:
        file = Sweep.model_validate(as_toml(tables))
        overlay = Sweep.model_validate(as_toml(flags))
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f" {step + 1}" if isinstance(step, int) else f", {step}" for step in first["loc"])
        raise UserError(f"{source}{place}: {complaint(first)}") from error
    changes = {key: getattr(overlay, key) for key in flags}
    changes["grid"] = file.grid | overlay.grid
    changes["baseline"] = file.baseline | overlay.baseline
    changes["settings"] = {name: value for name, value in file.settings.items() if name not in grid}
    return file.model_copy(update=changes)


def as_toml(value: Any) -> Any:
    """Give a value from Python the types that TOML has. Tuples, ranges and arrays become lists."""
    if isinstance(value, dict):
        return {str(key): as_toml(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(as_toml, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return value
