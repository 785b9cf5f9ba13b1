"""The options that choose among runs by their settings: --baseline, --tune and --where."""

from collections.abc import Iterable

from minigpt.runs.records import Json, ReportedRun
from minigpt.settings import Settings
from minigpt.study.arms import DEFAULTS
from minigpt.study.gathering import shareable_settings
from minigpt.study.labels import value_words
from minigpt.support.errors import UserError, choice, errors_in
from minigpt.support.validation import Assignments, assigned, split_list
from minigpt.training.resolve import normalised


def as_stored(settings: Json) -> Json:
    """Spell the settings that a user typed as a report keeps them."""
    typed = Settings.typed(settings)
    if idle := typed.keys() - DEFAULTS.keys():
        raise UserError(f"{min(idle)} does not change what a run learns, so reports do not know it.")
    return shareable_settings(normalised(typed))


def tuned_settings(names: Iterable[str]) -> list[str]:
    """Check the names of --tune. The word none stands for no setting."""
    known = ["none", *(name for name in DEFAULTS if name not in ("seed", "data", "val_data", "tuning"))]
    with errors_in("--tune"):
        return [choice("setting to tune", name.replace("-", "_"), known) for name in names]


def runs_where(runs: list[ReportedRun], where: Assignments) -> list[ReportedRun]:
    """Keep the runs that have one of the listed values, for each setting of `where`."""
    for name, given in assigned(where, "--where").items():
        values = split_list(given) if isinstance(given, str) else given
        if not isinstance(values, list | tuple):
            values = [values]
        wanted = [as_stored({name: value})[name] for value in values]
        _require_one("--where", name, wanted, [run.settings for run in runs])
        runs = [run for run in runs if run.settings[name] in wanted]
    return runs


def require_baseline(baseline: Json, runs: list[Json]) -> None:
    for name, value in baseline.items():
        _require_one("the baseline", name, [value], runs)


def _require_one(what: str, name: str, wanted: list[object], runs: list[Json]) -> None:
    present = list(dict.fromkeys(run[name] for run in runs))
    if not any(value in present for value in wanted):
        raise UserError(
            f"{what} matches no run: it has {name} = {', '.join(map(value_words, wanted))}, "
            f"and the runs have {', '.join(map(value_words, present))}."
        )
