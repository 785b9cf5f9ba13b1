"""`results`: all that was measured as one tidy table, with one value in each row. It needs no torch."""

from collections.abc import Iterator
from typing import Any

from minigpt.runs.records import Json, ReportedModel
from minigpt.study.arms import DEFAULTS, Arm, arms_of
from minigpt.study.gathering import Folders, as_paths, gather
from minigpt.study.observations import Basis, Observation, measured

# The column `precision` is that of the measurement, so the setting of that name is `train_precision`.
SETTINGS = [name for name in DEFAULTS if name not in ("seed", "precision")]
COLUMNS = [
    *(
        "run",
        "model",
        "seed",
        *SETTINGS,
        "train_precision",
        "task",
        "source",
        "metric",
        "value",
        "low",
        "high",
    ),
    *("length", "scaling", "factor", "fixed_factor", "text", "protocol", "precision", "basis", "item"),
]
# The points of a curve have a metric of their own, so that nobody averages them with the other losses.
CURVES = {"curve": "loss_by_tokens", "by-position": "loss_by_position"}


def results(folders: Folders) -> Any:
    """Return a pandas DataFrame of all that these runs, evaluations, sweeps or reports measured.

    Each row holds one value. docs/study.md describes the columns.
    """
    import pandas

    report = gather(as_paths(folders))
    return pandas.DataFrame(frame_rows(arms_of(report.runs), report.models), columns=COLUMNS)


def frame_rows(arms: list[Arm], models: list[ReportedModel]) -> Iterator[Json]:
    """Yield the rows of the frame. Its `basis` numbers the sets of values that may be compared."""
    bases: dict[Basis, int] = {}
    for row, observation in _described(arms, models):
        row |= observation._asdict()
        row["metric"] = CURVES.get(observation.source, observation.metric)
        row["scaling"], row["fixed_factor"] = observation.variant or (row.get("rope_scaling", "none"), None)
        row["protocol"] = observation.basis.protocol
        row["precision"] = observation.basis.precision
        row["basis"] = bases.setdefault(observation.basis, len(bases) + 1)
        yield row


def _described(arms: list[Arm], models: list[ReportedModel]) -> Iterator[tuple[Json, Observation]]:
    """Yield each observation after the columns that say of which model it is, and on which text."""
    for arm in arms:
        texts = {found["data_hash"]: found["data"] for run in arm.runs.values() for found in run.measurements}
        texts[arm["val_data"]] = arm.text
        shared = {"model": arm.label, "task": arm.task, "train_precision": arm["precision"]}
        for seed, observation in dict.fromkeys(arm.observed):  # two measurements may share a value
            run = arm.runs[seed]
            own = {"run": run.name, "seed": seed, "text": texts[observation.basis.text]}
            yield run.settings | shared | own, observation
    for model in models:
        for found in model.measurements:
            shared = {"pos": found["pos"], "context": found["training_length"], "text": found["data"]}
            for observation in measured(found):
                yield shared | {"model": model.name}, observation
