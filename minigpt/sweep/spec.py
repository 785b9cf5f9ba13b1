"""The sweep file, as typed tables. docs/sweeps.md describes it."""

import os
from functools import partial
from typing import Annotated, Any, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)

from minigpt.options import EvaluateOptions, MeasureOptions, ProbeOptions, SweepOptions
from minigpt.settings import EXECUTION, Settings
from minigpt.support.errors import UserError, unknown
from minigpt.support.validation import assigned, split_list

FLAGS = {"config": "preset", "seeds": "seeds", "models": "models"}
NOT_IN_A_FILE = {
    "seed": "Write seeds = [0, 1] above the first [table], or give --seeds 0 1.",
    "seeds": "Move it above the first [table].",
    "out": "The sweep names its runs. Give the sweep's folder with --out.",
    "device": "Give it with --device.",
    "scheme_file": "A file never runs code. Give it with --scheme-file.",
}


def _listed(value: Any) -> list[Any]:
    """One value, or one [table], stands for a list of one."""
    if value == []:
        raise UserError("the list is empty. Add a value, or leave the key out.")
    return value if isinstance(value, list) else [value]


def _choices(table: dict[str, Any]) -> dict[str, list[Any]]:
    """Several values for each setting, each of its type."""
    choices: dict[str, list[Any]] = {}
    for key, values in table.items():
        if values == []:
            raise UserError(f"{key} is an empty list. Add a value, or leave it out.")
        if (name := key.lower().replace("-", "_")) in choices:
            raise UserError(f"{name} is set twice. Keep one.")
        choices[name] = [Settings.typed({key: value})[name] for value in _listed(values)]
    return choices


def _refuse_reserved(table: dict[str, Any]) -> None:
    for key in table:
        if remedy := NOT_IN_A_FILE.get(key.replace("-", "_")):
            raise UserError(f"{key} cannot be set here. {remedy}")


def _settings(table: dict[str, Any]) -> dict[str, Any]:
    _refuse_reserved(table)
    if varied := [key for key, value in table.items() if isinstance(value, list)]:
        raise UserError(f"{varied[0]} is a list. Give one value, or move it to the grid.")
    return Settings.typed(table)


def _grid(table: dict[str, Any]) -> dict[str, list[Any]]:
    _refuse_reserved(table)
    grid = _choices(table)
    if idle := sorted(grid.keys() & EXECUTION):
        raise UserError(f"{idle[0]} does not change what a run learns. Give one value, under settings.")
    return grid


def _known(table: Any, keys: list[str]) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise UserError(f"must be a table, not {table!r}.")
    values = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in keys:
            _refuse_reserved({key: value})
            raise unknown("key", key, keys)
        if name in values:
            raise UserError(f"{name} is set twice. Keep one.")
        values[name] = value
    return values


Listed = BeforeValidator(_listed)
Count = Annotated[int, Field(ge=1)]
Word = Annotated[str, Field(pattern=r"^\S+$")]  # it becomes one line of a batch script
Where = Annotated[dict[str, Any], AfterValidator(_choices)]


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        return _known(table, list(cls.model_fields))


class Request(NamedTuple):
    """An [[evaluate]] or [[probe]] table."""

    where: dict[str, list[Any]]
    options: MeasureOptions


def _request(kind: type[MeasureOptions], table: Any) -> Request:
    keys = [
        "where",
        *(name for name in kind.model_fields if name not in ("out", "device", "dry_run")),
    ]
    given = _known(table, keys)
    if not isinstance(where := given.pop("where", {}), dict):
        raise UserError(f"where must be a table, not {where!r}.")
    if [] in given.values():
        raise UserError("the list is empty. Add a value, or leave the key out.")
    return Request(_choices(where), kind(**given))


class Stage(Schema):
    """Some runs, and what follows each of them."""

    settings: Annotated[dict[str, Any], AfterValidator(_settings)] = {}
    grid: Annotated[dict[str, Any], AfterValidator(_grid)] = {}
    evaluate: Annotated[
        list[Annotated[Request, PlainValidator(partial(_request, EvaluateOptions))]], Listed
    ] = []
    probe: Annotated[list[Annotated[Request, PlainValidator(partial(_request, ProbeOptions))]], Listed] = []
    fine_tune: Annotated[list["FineTune"], Listed] = []

    @model_validator(mode="after")
    def _fixed_or_varied(self) -> "Stage":
        if both := sorted(self.settings.keys() & self.grid.keys()):
            raise UserError(f"{both[0]} is in both settings and grid. Keep one.")
        return self


class FineTune(Stage):
    where: Where = {}

    @model_validator(mode="after")
    def _parent_is_implied(self) -> "FineTune":
        if "init_from" in self.settings | self.grid:
            raise UserError("a fine-tune starts from each run that `where` matches. Leave out init_from.")
        return self


class Group(Stage):
    preset: Annotated[str, Field(min_length=1)] | None = None
    seeds: Annotated[list[Annotated[int, Field(ge=0)]] | None, Listed] = None


class Slurm(Schema):
    partition: Word | None = None
    account: Word | None = None
    qos: Word | None = None
    constraint: Word | None = None
    exclude: Word | None = None
    gres: Word | None = None
    mem: Word | None = None
    gpus: Annotated[int, Field(ge=0)] = 0
    cpus_per_task: Count = 1
    timeout_min: Annotated[int, Field(ge=3)] = 60  # a job is told to stop 90 seconds before its limit


class Sweep(Group):
    title: str | None = None
    group: Annotated[list[Group], Listed] = []
    slurm: Slurm = Slurm()
    baseline: Annotated[dict[str, Any], AfterValidator(_settings)] = {}
    models: Annotated[list[Annotated[str, Field(min_length=1)]], Listed] = []

    @property
    def has_runs_of_its_own(self) -> bool:
        if self.models:  # the measurements may be for them alone
            return bool(self.settings or self.grid or self.fine_tune or (self.preset and not self.group))
        return not self.group or any(getattr(self, name) for name in Stage.model_fields)


def as_toml(value: Any) -> Any:
    """From Python, a list may come as a tuple, a range or an array, and a name as a path."""
    if isinstance(value, dict):
        return {str(key): as_toml(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(as_toml, value))
    return (
        os.fspath(value)
        if isinstance(value, os.PathLike)
        else value.tolist()
        if hasattr(value, "tolist")
        else value
    )


def read_sweep(tables: dict[str, Any], flags: SweepOptions, path: object) -> Sweep:
    """The flags are laid over the file's tables. `path` is named in errors."""
    tables, given = as_toml(tables), as_toml(flags.model_dump())
    tables |= {key: given[flag] for flag, key in FLAGS.items() if given.get(flag)}
    grid = {
        k: split_list(v) if isinstance(v, str) else v for k, v in assigned(given["grid"], "--grid").items()
    }
    if isinstance(settings := tables.get("settings"), dict):
        tables["settings"] = {
            key: value for key, value in settings.items() if key.replace("-", "_") not in grid
        }
    for key, more in (("grid", grid), ("baseline", assigned(given["baseline"], "--baseline"))):
        if more and isinstance(own := tables.get(key, {}), dict):
            tables[key] = {name.replace("-", "_"): value for name, value in own.items()} | more
    if not tables:
        raise UserError(
            f'{path} is empty. Give --grid pos=none,rope, or a file with [grid] and pos = ["none", "rope"].'
        )
    try:
        return Sweep.model_validate(tables)
    except ValidationError as error:
        first = error.errors()[0]
        steps = (f" {step + 1}" if isinstance(step, int) else f", {step}" for step in first["loc"])
        if "error" in first.get("ctx", {}):
            reason = first["ctx"]["error"]
        elif first["type"] == "string_pattern_mismatch":
            reason = f"must be one word, not {first['input']!r}."
        else:
            rule = (
                first["msg"]
                .replace("Input should", "must")
                .replace("String should", "must")
                .replace("valid dictionary", "table")
            )
            reason = f"{rule}, not {first['input']!r}."
        raise UserError(f"{path}{''.join(steps)}: {reason}") from error
